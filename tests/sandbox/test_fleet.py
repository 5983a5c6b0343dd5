import pytest

from gpuwb.errors import UsageError
from gpuwb.model.gpus.simulated import Fault
from gpuwb.sandbox.fleet import DEFAULT_FLEET, FleetNode, check_fleet, read_fleet


def read(tmp_path, text):
    path = tmp_path / "fleet.yaml"
    path.write_text(text)
    return read_fleet(path)


def test_a_fleet_file_is_read_as_written(tmp_path):
    text = """
nodes:
  - name: 001
    model: NVIDIA L4
    gpus: 4
    labels: {rack: 17, spot: true}
    taints: ["nvidia.com/gpu=present:NoSchedule"]
    faults: {3: stuck-bit}
"""
    assert read(tmp_path, text) == [
        FleetNode(
            name="001",
            model="NVIDIA L4",
            gpus=4,
            labels={"rack": "17", "spot": "true"},
            taints=["nvidia.com/gpu=present:NoSchedule"],
            faults={3: Fault.STUCK_BIT},
        )
    ]


def test_json_can_name_a_fault_although_its_keys_are_text(tmp_path):
    [node] = read(tmp_path, '{"nodes": [{"name": "a", "model": "NVIDIA L4", "gpus": 2, "faults": {"1": "hang"}}]}')
    assert node.faults == {1: Fault.HANG}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("name: a, gpus: 2, model: NVIDIA H100 80GB HBM", "Did you mean 'NVIDIA H100 80GB HBM3'"),
        ("name: a, gpus: 2, model: NVIDIA L4, faults: {0: stuck-bat}", "Did you mean 'stuck-bit'"),
        ("name: a, gpus: 2, model: NVIDIA L4, faults: {2: hang}", "there is no GPU 2"),
        ("name: a, gpus: 2, model: NVIDIA L4, faults: {-1: hang}", "there is no GPU -1"),
        ("name: a, gpus: 0, model: NVIDIA L4", "gpus must be from 1"),
        ("name: a, gpus: 2, model: NVIDIA L4, replicas: 0", "replicas must be from 1"),
        ("name: GPU_1, gpus: 2, model: NVIDIA L4", "not a valid node name"),
        ("name: b, gpus: 2, model: NVIDIA L4", "'b' appears 2 times"),
        ("name: a, gpus: 2, model: NVIDIA L4, taints: [special]", "has no effect"),
        ("name: a, gpus: 2, model: NVIDIA L4, taints: ['k:NoShedule']", "Did you mean 'NoSchedule'"),
        ("name: a, gpus: 2, model: NVIDIA L4, taints: ['k=1:NoSchedule', 'k=2:NoSchedule']", "appears twice"),
        ("name: a, gpus: 2, model: NVIDIA L4, labels: {rack: row 1}", "not a valid value"),
        ("name: a, gpus: 2, model: NVIDIA L4, fault: {}", "Did you mean 'faults'"),
        ("name: a, gpus: 2", "missing required field `model`"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, fields, cause):
    with pytest.raises(UsageError, match=r"fleet\.yaml") as raised:
        read(tmp_path, f"nodes:\n- {{name: b, gpus: 1, model: NVIDIA L4}}\n- {{{fields}}}")
    assert cause in str(raised.value)


def test_the_built_in_fleet_is_valid_and_has_both_vendors():
    check_fleet(DEFAULT_FLEET)
    assert {node.model.split()[0] for node in DEFAULT_FLEET} == {"NVIDIA", "AMD"}


@pytest.mark.parametrize(
    ("model", "fault", "why"),
    [("NVIDIA L4", "link-down", "without NVLinks"), ("AMD Instinct MI300X", "gsp-timeout", "only NVIDIA's driver")],
)
def test_a_fault_that_the_model_cannot_have_is_refused(tmp_path, model, fault, why):
    (tmp_path / "fleet.yaml").write_text(f"nodes: [{{name: a, model: {model}, gpus: 2, faults: {{1: {fault}}}}}]")
    with pytest.raises(UsageError, match=f"node a: GPU 1 .* cannot have the fault {fault}: .*{why}"):
        read_fleet(tmp_path / "fleet.yaml")
