"""Which build of the node image serves a GPU."""

import re

PLACEHOLDER = "{flavour}"

_LEAST_CUDA13_CAPABILITY = 7.5
_LEAST_CUDA13_DRIVER = 580


def flavour_for(vendor: str | None, compute_capability: float | None, driver: str | None) -> str:
    """CUDA 12 runs on every newer driver too, so it takes whatever is unknown."""
    if vendor == "amd":
        return "rocm"
    branch = re.match(r"\d+", driver or "")
    is_new = branch and int(branch[0]) >= _LEAST_CUDA13_DRIVER and (compute_capability or 0) >= _LEAST_CUDA13_CAPABILITY
    return "cuda13" if is_new else "cuda12"
