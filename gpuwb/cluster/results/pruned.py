"""Which campaigns have lost records to a prune, so that a history which never synced them can tell."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from gpuwb.cluster.client.annotations import report_damaged
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.objects import ConfigMap
from gpuwb.cluster.results import config_maps
from gpuwb.model.results.journal import ZonedTime

KIND = "pruned"
# The latest. A history that lacks older ones lacks these too, or noted its gap at an earlier sync.
_MOST_CAMPAIGNS = 2000


class PrunedCampaign(Struct, frozen=True, array_like=True):
    # How many runs it had, and when the last ended.
    runs: int
    time: ZonedTime


def read_pruned(cluster: Cluster) -> dict[str, PrunedCampaign]:
    return _opened(config_maps.find(cluster, KIND))


def note_pruned(cluster: Cluster, campaigns: Mapping[str, PrunedCampaign]) -> None:
    def edit(stored: ConfigMap | None) -> bytes:
        known = _opened(stored)
        known |= {name: new for name, new in campaigns.items() if name not in known or new.runs >= known[name].runs}
        return msgspec.json.encode(dict(sorted(known.items(), key=lambda item: item[1].time)[-_MOST_CAMPAIGNS:]))

    if campaigns:
        config_maps.change(cluster, KIND, KIND, edit)


def _opened(stored: ConfigMap | None) -> dict[str, PrunedCampaign]:
    try:
        return msgspec.json.decode(config_maps.text_of(stored), type=dict[str, PrunedCampaign]) if stored else {}
    except msgspec.DecodeError as error:
        assert stored
        report_damaged(stored, str(error)[:200])
        return {}
