"""Requests about the ConfigMaps that hold records, journal entries and plans."""

from collections.abc import Iterator, Mapping, Sequence

from gpuwb.cluster.client.api import CONFIG_MAPS
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.objects import ConfigMap, Meta, Named

# Up to this many are fetched one by one; beyond, one listing is cheaper.
_FEW = 50


def list_metadata(cluster: Cluster, selector: str) -> list[Meta]:
    items = cluster.api.items(cluster.path(CONFIG_MAPS), Named, {"labelSelector": selector}, metadata_only=True)
    return [item.metadata for item in items]


def find(cluster: Cluster, name: str) -> ConfigMap | None:
    return cluster.api.find(cluster.path(CONFIG_MAPS, name), ConfigMap)


def fetch_pages(cluster: Cluster, selector: str, wanted: Sequence[Meta]) -> Iterator[list[ConfigMap]]:
    if len(wanted) > _FEW:
        uids = {item.uid for item in wanted}
        for page, _ in cluster.api.pages(cluster.path(CONFIG_MAPS), ConfigMap, {"labelSelector": selector}):
            yield [stored for stored in page if stored.metadata.uid in uids]
    elif wanted:
        yield list(filter(None, (find(cluster, item.name) for item in wanted)))


def create_immutable(cluster: Cluster, metadata: Mapping[str, object], key: str, content: bytes) -> bool:
    """False if the name is taken."""
    body = {"metadata": metadata, "immutable": True, "binaryData": {key: content}}
    return cluster.api.create(cluster.path(CONFIG_MAPS), body)


def annotate(cluster: Cluster, name: str, key: str, value: str) -> None:
    cluster.api.patch(cluster.path(CONFIG_MAPS, name), {"metadata": {"annotations": {key: value}}})


def delete(cluster: Cluster, name: str) -> bool:
    return cluster.api.delete(cluster.path(CONFIG_MAPS, name))
