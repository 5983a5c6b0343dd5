"""The ways in which a pod can reach a GPU that the device plugin has withdrawn."""

from enum import StrEnum


class Route(StrEnum):
    RUNTIME_CLASS = "runtime-class"
    # Under the GPU Operator's CDI, NVIDIA's runtime refuses a UUID: the one device that it knows is `all`.
    MANAGEMENT = "management"
    # For nodes whose default runtime is NVIDIA's, as on EKS and AKS.
    DEFAULT_RUNTIME = "default-runtime"
    VOLUME_MOUNTS = "volume-mounts"
    CDI = "cdi"
    GKE = "gke"
    AMD = "amd"
