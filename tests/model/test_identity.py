import pytest

from gpuwb.model.gpus.identity import matches, same_gpu, same_slot
from gpuwb.model.results.records import Gpu

A, B = "0000:1a:00.0", "0000:2b:00.0"
NVIDIA = Gpu(vendor="nvidia", uuid="GPU-a", serial="1", pci=A, index=0)
AMD = Gpu(vendor="amd", uuid="GPU-00c0ffee", serial="7", pci=A, index=0)


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        pytest.param(NVIDIA, Gpu(uuid="GPU-A", pci=B), (True, False, True), id="moved to another slot"),
        pytest.param(NVIDIA, Gpu(uuid="GPU-b", serial="2", pci=A), (False, True, False), id="replaced"),
        pytest.param(
            NVIDIA, Gpu(uuid="GPU-b", serial="1", pci=B), (False, False, False), id="another GPU of its board"
        ),
        pytest.param(NVIDIA, Gpu(serial="1", pci=B), (None, False, False), id="the same, with no UUID"),
        pytest.param(NVIDIA, Gpu(uuid="MIG-c", serial="1", pci=A), (True, True, True), id="its MIG slice"),
        pytest.param(NVIDIA, Gpu(pci=A, index=3), (None, True, True), id="a kernel log's address"),
        pytest.param(NVIDIA, Gpu(index=0), (None, True, True), id="a label's index"),
        pytest.param(NVIDIA, Gpu(), (None, False, False), id="no name"),
        pytest.param(AMD, Gpu(uuid="b4ff74a1-0000", serial="7"), (True, False, True), id="AMD's exporter"),
        pytest.param(AMD, Gpu(uuid="b4ff74a1-0000", serial="8", pci=A), (False, True, False), id="a replaced AMD GPU"),
    ],
)
def test_two_descriptions_are_compared_by_hardware_and_then_by_slot(one, other, expected):
    for pair in ((one, other), (other, one)):
        assert (same_gpu(*pair), same_slot(*pair), matches(*pair)) == expected
