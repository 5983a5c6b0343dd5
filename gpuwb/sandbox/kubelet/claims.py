"""Stands in for a storage provisioner: each claim gets a volume, which Kubernetes' own controller then binds."""

import logging
import shutil
from pathlib import Path
from typing import Any

from gpuwb.cluster.client.api import Api, Resource
from gpuwb.cluster.client.informer import Informer
from gpuwb.cluster.client.objects import Named
from gpuwb.errors import ClusterError
from gpuwb.model.names import digest
from gpuwb.sandbox.layout import Layout

_CLASS = "sandbox"
_CLASSES = Resource("storage.k8s.io/v1", "storageclasses")
_CLAIMS = Resource("v1", "persistentvolumeclaims")
_VOLUMES = Resource("v1", "persistentvolumes")


class _Claim(Named, frozen=True):
    spec: dict[str, Any] = {}  # noqa: RUF012


def claim_folder(layout: Layout, namespace: str, claim: str) -> Path:
    return layout.state / "claims" / digest(f"{namespace}/{claim}")


def provision_claims(api: Api, layout: Layout) -> None:
    """From now on, in a thread of its own."""
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    api.create(_CLASSES.path(), {"metadata": {"name": _CLASS, "annotations": default}, "provisioner": "gpuwb/sandbox"})

    def observe(claim: _Claim, deleted: bool) -> None:
        meta, volume = claim.metadata, f"pvc-{claim.metadata.uid}"
        try:
            if deleted:
                shutil.rmtree(claim_folder(layout, meta.namespace, meta.name), ignore_errors=True)
                api.delete(_VOLUMES.path(name=volume))
            elif claim.spec.get("storageClassName") == _CLASS and not claim.spec.get("volumeName"):
                api.create(_VOLUMES.path(), {"metadata": {"name": volume}, "spec": _volume_for(claim)})
        except ClusterError as error:
            logging.warning("claim %s: %s", meta.name, error)

    Informer(api, _CLAIMS.path(), _Claim, observe).start()


def _volume_for(claim: _Claim) -> dict[str, Any]:
    meta = claim.metadata
    return {
        "storageClassName": _CLASS,
        "accessModes": claim.spec["accessModes"],
        "capacity": {"storage": claim.spec["resources"]["requests"]["storage"]},
        "claimRef": {"namespace": meta.namespace, "name": meta.name, "uid": meta.uid},
        # Only a name: nothing mounts it, and the controller deletes no files of a retained volume.
        "csi": {"driver": "sandbox.gpuwb", "volumeHandle": meta.uid},
        "persistentVolumeReclaimPolicy": "Retain",
    }
