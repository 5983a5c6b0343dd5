"""Which of a machine's GPUs a container's spec would reach, with or without requesting them."""

from collections.abc import Mapping

from gpuwb.cluster.nodes.routes import NVIDIA_RUNTIME
from gpuwb.sandbox.kubelet.exporters import EXPORTERS
from gpuwb.sandbox.kubelet.machine import Machine
from gpuwb.sandbox.kubelet.specs import ContainerSpec, Pod

_DEVICE_MOUNTS = "/var/run/nvidia-container-devices/"
_GKE_DRIVER = "/home/kubernetes/bin/nvidia"
# What each vendor's runtime hides from the program, among the GPUs that its container has.
_FILTERS = {"nvidia": ("CUDA_VISIBLE_DEVICES",), "amd": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")}


def reachable(
    machine: Machine, pod: Pod, container: ContainerSpec, env: Mapping[str, str], allocated: list[int]
) -> list[int]:
    """Host indexes, in the order in which the container sees them."""
    every = list(range(machine.node.gpus))
    privileged = container.security_context.privileged
    mounted = {mount.name for mount in container.volume_mounts}
    host_paths = {
        volume["hostPath"]["path"].rstrip("/")
        for volume in pod.spec.volumes
        if "hostPath" in volume and volume["name"] in mounted
    }
    if machine.vendor == "amd":
        reached = every if privileged and {"/dev/kfd", "/dev/dri"} <= host_paths else allocated
    elif "cloud.google.com/gke-accelerator" in machine.node.labels:
        # GKE has no NVIDIA runtime: only the driver's folder and privilege open the devices.
        reached = every if privileged and _GKE_DRIVER in host_paths else allocated
    else:
        reached = allocated or _select(machine, every, _toolkit_request(pod, container, env))
    if privileged and reached:
        reached = every
    for variable in _FILTERS[machine.vendor]:
        if variable in env:
            reached = _select(machine, reached, env[variable].split(","))
    return list(dict.fromkeys(reached))


def unresolvable_under_cdi(pod: Pod, env: Mapping[str, str]) -> list[str]:
    """The devices that the GPU Operator's runtime would look for in vain, if it uses CDI."""
    names = env.get("NVIDIA_VISIBLE_DEVICES", "").split(",") if pod.spec.runtime_class_name == NVIDIA_RUNTIME else []
    return [f"management.nvidia.com/gpu={name}" for name in names if name not in ("all", "void", "")]


def _toolkit_request(pod: Pod, container: ContainerSpec, env: Mapping[str, str]) -> list[str]:
    """The devices asked of NVIDIA's container toolkit: by CDI annotation, else by mounts, else by the variable."""
    annotation = pod.metadata.annotations.get(f"nvidia.cdi.k8s.io/container.{container.name}", "")
    kinds = {"k8s.device-plugin.nvidia.com/gpu"}
    if pod.metadata.namespace == EXPORTERS["nvidia"].namespace:
        kinds.add("management.nvidia.com/gpu")
    devices = (device.strip().partition("=") for device in annotation.split(","))
    annotated = [name for kind, _, name in devices if kind in kinds]
    paths = (mount.mount_path for mount in container.volume_mounts)
    mounted = [path.removeprefix(_DEVICE_MOUNTS) for path in paths if path.startswith(_DEVICE_MOUNTS)]
    has_runtime = pod.spec.runtime_class_name == NVIDIA_RUNTIME
    return annotated or mounted or (env.get("NVIDIA_VISIBLE_DEVICES", "").split(",") if has_runtime else [])


def _select(machine: Machine, among: list[int], names: list[str]) -> list[int]:
    """Each name is `all`, a UUID or a position."""
    if "all" in names:
        return among
    known = {name: index for at, index in enumerate(among) for name in (str(at), machine.gpus[index].gpu.uuid)}
    return [known[name.strip()] for name in names if name.strip() in known]
