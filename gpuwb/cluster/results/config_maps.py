"""Requests about the ConfigMaps that hold records, journal entries, plans and failure logs."""

import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.api import CONFIG_MAPS, ApiError
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.objects import ConfigMap, Meta, Named
from gpuwb.errors import ClusterError

# Up to this many are fetched one by one; beyond, one listing is cheaper.
_FEW = 50
_SWAP_TRIES = 60
_KEY = "data.json"


def list_metadata(cluster: Cluster, selector: str) -> list[Meta]:
    items = cluster.api.items(cluster.path(CONFIG_MAPS), Named, {"labelSelector": selector}, metadata_only=True)
    return [item.metadata for item in items]


def list_whole(cluster: Cluster, selector: str) -> list[ConfigMap]:
    return cluster.api.items(cluster.path(CONFIG_MAPS), ConfigMap, {"labelSelector": selector})


def find(cluster: Cluster, name: str) -> ConfigMap | None:
    return cluster.api.find(cluster.path(CONFIG_MAPS, name), ConfigMap)


def fetch_pages(cluster: Cluster, selector: str, wanted: Sequence[Meta]) -> Iterator[list[ConfigMap]]:
    if len(wanted) > _FEW:
        uids = {item.uid for item in wanted}
        for page, _ in cluster.api.pages(cluster.path(CONFIG_MAPS), ConfigMap, {"labelSelector": selector}):
            yield [stored for stored in page if stored.metadata.uid in uids]
    elif wanted:
        yield list(filter(None, (find(cluster, item.name) for item in wanted)))


def create_immutable(cluster: Cluster, metadata: Mapping[str, Any], key: str, content: bytes) -> bool:
    """False if the name is taken."""
    notes = {**metadata.get("annotations", {}), keys.BYTES: str(len(content))}
    body = {"metadata": {**metadata, "annotations": notes}, "immutable": True, "binaryData": {key: content}}
    return cluster.api.create(cluster.path(CONFIG_MAPS), body)


def annotate(cluster: Cluster, name: str, key: str, value: str) -> None:
    cluster.api.patch(cluster.path(CONFIG_MAPS, name), {"metadata": {"annotations": {key: value}}})


def label(cluster: Cluster, name: str, key: str, value: str) -> None:
    """One that has just been deleted is no error."""
    try:
        cluster.api.patch(cluster.path(CONFIG_MAPS, name), {"metadata": {"labels": {key: value}}})
    except ApiError as error:
        if error.status != 404:
            raise


def text_of(stored: ConfigMap) -> str:
    """Of one that `change` wrote."""
    return stored.data.get(_KEY, "")


def change(cluster: Cluster, name: str, kind: str, edit: Callable[[ConfigMap | None], bytes | None]) -> bool:
    """Compare-and-swap: `edit` is asked again whenever another writer came between. True if it was applied."""
    for attempt in range(_SWAP_TRIES):
        stored = find(cluster, name)
        if (content := edit(stored)) is None:
            return False
        version = {"resourceVersion": stored.metadata.resource_version} if stored else {}
        metadata = {"name": name, "labels": {keys.KIND: kind}, "annotations": {keys.BYTES: str(len(content))}}
        body = {"metadata": metadata | version, "data": {_KEY: content.decode()}}
        try:
            if stored:
                cluster.api.patch(cluster.path(CONFIG_MAPS, name), body)
            if stored or cluster.api.create(cluster.path(CONFIG_MAPS), body):
                return True
        except ApiError as error:
            if not stored or error.status not in (404, 409):
                raise
        time.sleep(random.uniform(0, 0.01 * attempt))
    raise ClusterError(f"ConfigMap {name} could not be updated: something else kept changing it. Try again")


def delete(cluster: Cluster, name: str, version: str | None = None) -> bool:
    return cluster.api.delete(cluster.path(CONFIG_MAPS, name), version=version)
