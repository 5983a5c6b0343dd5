import json
import re

import pytest
import yaml

import gpuwb
from gpuwb.workbench.options.frames import rows_of
from tests.conftest import H100, MI300X

NVIDIA = "nvidia.com/gpu"
GKE = "cloud.google.com/gke-"
MACHINE = "node.kubernetes.io/instance-type"


@pytest.fixture
def read(tmp_path):
    def read_node(labels, capacity, dump=json.dumps):
        counts = {name: str(count) for name, count in capacity.items()}
        node = {
            "kind": "Node",
            "metadata": {"name": "001", "labels": labels},
            "status": {"capacity": counts, "allocatable": counts},
        }
        (tmp_path / "nodes").write_text(dump({"kind": "List", "items": [node]}))
        return next(iter(rows_of(gpuwb.read_nodes(tmp_path / "nodes"))), None)

    return read_node


def brief(row):
    return row["vendor"], row["model"], row["gpus"], row["capacity"], row["sharing"]


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
@pytest.mark.parametrize(
    ("labels", "capacity", "expected"),
    [
        ({f"{GKE}accelerator": "nvidia-l4"}, {NVIDIA: 2}, ("nvidia", "NVIDIA L4", 2, 2, "none")),
        (
            {
                f"{GKE}accelerator": "nvidia-tesla-t4",
                f"{GKE}gpu-sharing-strategy": "time-sharing",
                f"{GKE}max-shared-clients-per-gpu": "3",
            },
            {NVIDIA: 6},
            ("nvidia", "Tesla T4", 2, 6, "time-slicing"),
        ),
        (
            {f"{GKE}accelerator": "nvidia-tesla-a100", f"{GKE}gpu-partition-size": "1g.5gb"},
            {NVIDIA: 14},
            ("nvidia", "NVIDIA A100-SXM4-40GB", None, 14, "mig"),
        ),
        ({MACHINE: "g5.12xlarge"}, {NVIDIA: 4}, ("nvidia", "NVIDIA A10G", 4, 4, "none")),
        ({MACHINE: "Standard_NC4as_T4_v3"}, {NVIDIA: 1}, ("nvidia", "Tesla T4", 1, 1, "none")),
        (
            {f"{NVIDIA}.count": "2", f"{NVIDIA}.replicas": "5", f"{NVIDIA}.sharing-strategy": "mps"},
            {NVIDIA: 10},
            ("nvidia", None, 2, 10, "mps"),
        ),
        ({f"{NVIDIA}.count": "8"}, {NVIDIA: 7}, ("nvidia", None, 8, 7, "none")),
        ({f"{NVIDIA}.count": "8"}, {NVIDIA: "1k"}, ("nvidia", None, 8, 1000, "time-slicing")),
        ({}, {"amd.com/cpx_nps4": 64}, ("amd", None, None, 64, "partitions")),
    ],
)
def test_each_platforms_nodes(read, labels, capacity, expected, dump):
    assert brief(read(labels, capacity, dump)) == expected


@pytest.mark.parametrize(
    "labels",
    [
        {f"{NVIDIA}.present": "true"},
        {f"{GKE}accelerator": "nvidia-l4"},
        {MACHINE: "p5.48xlarge"},
        {"accelerator": "nvidia"},
    ],
)
def test_a_gpu_node_with_no_resource_is_listed_with_that_reason(read, labels):
    row = read(labels, {})
    assert (row["node"], row["gpus"], row["in_use"]) == ("001", None, None)
    assert "advertises no GPU resource" in row["note"]


def test_a_resource_is_known_in_any_letter_case(read):
    assert read({}, {"nvidia.com/GPU": 8}) == read({}, {"nvidia.com/gpu": 8}) is not None


def test_a_node_with_no_gpu_is_left_out(read):
    assert read({MACHINE: "m5.large"}, {"cpu": 2}) is None


@pytest.mark.parametrize("key", [f"{GKE}nodepool", "eks.amazonaws.com/nodegroup", "kubernetes.azure.com/agentpool"])
def test_the_pool(read, key):
    assert read({key: "train"}, {NVIDIA: 1})["pool"] == "train"


@pytest.mark.parametrize(
    ("name", "capacity", "expected"),
    [
        ("amd-mi300x.labels.txt", {"amd.com/gpu": 8}, ("amd", MI300X, 8, 8, "none")),
        ("h100-mig-disabled.labels.json", {NVIDIA: 1}, ("nvidia", H100, 1, 1, "none")),
        ("h100-mig-single.labels.txt", {NVIDIA: 7}, ("nvidia", H100, None, 7, "mig")),
        (
            "h100-mig-mixed.labels.json",
            {NVIDIA: 0, "nvidia.com/mig-1g.10gb": 2, "nvidia.com/mig-2g.20gb": 1, "nvidia.com/mig-3g.40gb": 1},
            ("nvidia", H100, 1, 4, "mig"),
        ),
        ("t4-timeslicing-aws-openshift.labels.txt", {NVIDIA: 8}, ("nvidia", "Tesla T4", 1, 8, "time-slicing")),
        ("t4-timeslicing.describe.txt", {NVIDIA: 16}, ("nvidia", "Tesla T4", 4, 16, "time-slicing")),
        (
            "t4-timeslicing-renamed.describe.txt",
            {NVIDIA: 0, f"{NVIDIA}.shared": 16},
            ("nvidia", "Tesla T4", 4, 16, "time-slicing"),
        ),
        ("vgpu-a100-10c.labels.txt", {NVIDIA: 1}, ("nvidia", "GRID-A100-10C", 1, 1, "none")),
    ],
)
def test_published_label_sets(read, samples, name, capacity, expected):
    text = (samples / "nvidia" / "nodes" / name).read_text()
    labels = dict(re.findall(r'"(.+?)": "(.*?)"', text) or re.findall(r"(\S+)=(\S+)", text))
    assert brief(read(labels, capacity)) == expected
