"""Reaching a GPU that the device plugin has withdrawn, which no resource request can.

These pods bypass Kubernetes' accounting, so they are only for a GPU known to be withdrawn and held by nobody.
"""

from collections.abc import Sequence
from typing import Any

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.api import Api, Resource
from gpuwb.cluster.client.objects import Named
from gpuwb.cluster.nodes.inventory import GpuNode
from gpuwb.model.gpus.routes import Route

RUNTIME_CLASSES = Resource("node.k8s.io/v1", "runtimeclasses")

NVIDIA_RUNTIME = "nvidia"
# The GPU Operator makes this class only when it uses CDI, as it does by default from 25.10.
NVIDIA_CDI_RUNTIME = "nvidia-cdi"


def choose_route(api: Api, node: GpuNode) -> Route:
    """`volume-mounts` is a setting of the container toolkit that no label shows, so it has to be asked for."""
    if node.vendor == "amd":
        return Route.AMD
    if node.is_on_gke:
        return Route.GKE
    if api.find(RUNTIME_CLASSES.path(name=NVIDIA_RUNTIME), Named):
        uses_cdi = api.find(RUNTIME_CLASSES.path(name=NVIDIA_CDI_RUNTIME), Named)
        return Route.MANAGEMENT if uses_cdi else Route.RUNTIME_CLASS
    # The GPU Operator makes that runtime class unless it runs its NRI plugin.
    has_operator = node.labels.get("nvidia.com/gpu.deploy.container-toolkit") == "true"
    return Route.CDI if has_operator else Route.DEFAULT_RUNTIME


def take_route(template: dict[str, Any], route: Route, uuids: Sequence[str]) -> None:
    """Change a pod template so that it reaches these GPUs. Where the pod sees them all, its runner chooses."""
    pod = template["spec"]
    container = pod["containers"][0]
    if route is Route.CDI:
        devices = ",".join(f"k8s.device-plugin.nvidia.com/gpu={uuid}" for uuid in uuids)
        template["metadata"]["annotations"][f"nvidia.cdi.k8s.io/container.{keys.CONTAINER}"] = devices
    elif route is Route.GKE:
        mount_host_path(pod, "/home/kubernetes/bin/nvidia", "/usr/local/nvidia")
    elif route is Route.AMD:
        mount_host_path(pod, "/dev/kfd", "/dev/kfd")
        mount_host_path(pod, "/dev/dri", "/dev/dri")
    elif route is Route.VOLUME_MOUNTS:
        for uuid in uuids:
            mount_host_path(pod, "/dev/null", f"/var/run/nvidia-container-devices/{uuid}")
    else:
        devices = "all" if route is Route.MANAGEMENT else ",".join(uuids)
        container["env"].append({"name": "NVIDIA_VISIBLE_DEVICES", "value": devices})
    if route in (Route.RUNTIME_CLASS, Route.MANAGEMENT):
        pod["runtimeClassName"] = pod["runtimeClassName"] or NVIDIA_RUNTIME
    if route in (Route.GKE, Route.AMD):
        pod["securityContext"] = {"runAsUser": 0}
        container["securityContext"] = {"privileged": True}


def mount_host_path(pod: dict[str, Any], host_path: str, mount_path: str, kind: str = "") -> None:
    name = f"host-{len(pod['volumes'])}"
    pod["volumes"].append({"name": name, "hostPath": {"path": host_path, "type": kind}})
    pod["containers"][0]["volumeMounts"].append({"name": name, "mountPath": mount_path})
