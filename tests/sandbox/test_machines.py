"""The agent's machines: their Node objects and exporters, and which GPUs a container gets."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.api import ApiError
from gpuwb.errors import UsageError
from gpuwb.model.gpus.simulated import Fault
from gpuwb.model.recipes.limits import model_names
from tests.conftest import MI300X
from tests.sandbox.pods import SHOW_GPUS, SLEEP, Pod, gpuwb_container, is_alive, tenant_container
from tests.waiting import wait_for

DCGM = ("gpu-operator", "app=nvidia-dcgm-exporter", 9400)
AMD = ("kube-amd-gpu", "app.kubernetes.io/name=metrics-exporter", 5000)
PRIVILEGED = {"securityContext": {"privileged": True}}


def read_node(sandbox, name):
    return sandbox.api.get(f"/api/v1/nodes/{name}", dict)


def scrape(sandbox, name, namespace, selector, port):
    pods = f"/api/v1/namespaces/{namespace}/pods"
    [pod] = sandbox.api.items(pods, dict, {"labelSelector": selector, "fieldSelector": f"spec.nodeName={name}"})
    page = sandbox.api.send("GET", f"{pods}/{pod['metadata']['name']}:{port}/proxy/metrics", patience_s=0)
    return {family.name: family.samples for family in text_string_to_metric_families(page.data.decode())}


def test_a_node_looks_as_the_gpu_operator_leaves_it(sandbox, node):
    found = read_node(sandbox, node(gpus=2, replicas=4, labels={"rack": "r1"}, taints=["special=gpu:NoExecute"]))
    labels = found["metadata"]["labels"]
    assert labels["nvidia.com/gpu.product"] == "NVIDIA-H100-80GB-HBM3-SHARED"
    assert (labels["nvidia.com/gpu.count"], labels["nvidia.com/gpu.replicas"], labels["rack"]) == ("2", "4", "r1")
    assert found["status"]["capacity"]["nvidia.com/gpu"] == found["status"]["allocatable"]["nvidia.com/gpu"] == "8"
    assert found["spec"]["taints"] == [{"key": "special", "value": "gpu", "effect": "NoExecute"}]
    assert [(each["type"], each["status"]) for each in found["status"]["conditions"]] == [("Ready", "True")]


def test_a_node_may_have_the_longest_name(sandbox, node):
    name = node(name=".".join(["n" * 63] * 4)[:253])
    assert len(scrape(sandbox, name, *DCGM)["DCGM_FI_DEV_GPU_TEMP"]) == 2


def test_dcgm_exporter_names_each_gpu_its_holder_and_its_xid(sandbox, node):
    name = node()
    truth = [card.gpu for card in sandbox.gpus(name)]
    assert "DCGM_FI_DEV_XID_ERRORS" not in scrape(sandbox, name, *DCGM)
    sandbox.set_health(name, 1, False)
    tenant = Pod(sandbox, name, tenant_container(gpus=1)).running()
    page = scrape(sandbox, name, *DCGM)
    rows = [(each.labels["gpu"], each.labels["UUID"], each.labels.get("pod")) for each in page["DCGM_FI_DEV_FB_USED"]]
    assert rows == [("0", truth[0].uuid, tenant.name), ("1", truth[1].uuid, None)]
    [xid] = page["DCGM_FI_DEV_XID_ERRORS"]
    assert (xid.labels["pci_bus_id"], xid.labels["err_code"], xid.value) == ("00000000:28:00.0", "48", 48)


def test_an_amd_gpus_health_shows_in_its_page_its_label_and_allocatable(sandbox, node):
    name = node(gpus=3, model=MI300X)

    def seen():
        found, samples = read_node(sandbox, name), scrape(sandbox, name, *AMD)["gpu_health"]
        return (
            {each.labels["gpu_id"]: each.value for each in samples},
            found["metadata"]["labels"].get("metricsexporter.amd.com.gpu.1.state"),
            [found["status"][key]["amd.com/gpu"] for key in ("capacity", "allocatable")],
        )

    sandbox.set_health(name, 1, False)
    assert seen() == ({"0": 1, "1": 0, "2": 1}, "unhealthy", ["3", "2"])
    sandbox.set_health(name, 1, True)
    assert seen() == ({"0": 1, "1": 1, "2": 1}, None, ["3", "3"])


def test_an_exporter_answers_on_its_own_port_alone(sandbox, node):
    with pytest.raises(ApiError, match="connection refused"):
        scrape(sandbox, node(), *DCGM[:2], 5000)


def test_a_node_can_do_without_an_exporter(sandbox, node):
    assert sandbox.api.items("/api/v1/pods", dict, {"fieldSelector": f"spec.nodeName={node(exporter=False)}"}) == []


def test_a_removed_node_takes_its_processes_and_reports_nothing(sandbox, node):
    pod = Pod(sandbox, name := node(), gpuwb_container(SLEEP, gpus=2)).ready()
    processes = pod.processes()
    sandbox.remove_node(name)
    assert not any(map(is_alive, processes))
    assert sandbox.api.find(f"/api/v1/nodes/{name}", dict) is None
    # By the time that a later pod runs, any report would have been made.
    Pod(sandbox, node(), tenant_container()).running()
    assert pod.status()["phase"] == "Running"

    node(name=name)
    assert pod.ended()["reason"] == "NodeLost"
    assert len(scrape(sandbox, name, *DCGM)["DCGM_FI_DEV_GPU_TEMP"]) == 2


def test_a_pod_on_an_unknown_node_is_left_alone_until_that_node_joins(sandbox, node):
    name = f"{(known := node())}-later"
    stray = Pod(sandbox, name, tenant_container(), nodeName=name)
    Pod(sandbox, known, tenant_container()).running()
    assert stray.status()["phase"] == "Pending"
    node(name=name)
    stray.running()


def test_every_known_model_makes_a_node(sandbox, node):
    for model in model_names():
        capacity = read_node(sandbox, node(model=model, exporter=False))["status"]["capacity"]
        assert capacity["amd.com/gpu" if model.startswith("AMD") else "nvidia.com/gpu"] == "2"


def uuids(sandbox, name):
    return [card.gpu.uuid for card in sandbox.gpus(name)]


def host_paths(**paths):
    """Mounts and volumes, from pairs of the container's path and the host's."""
    mounts = [{"name": name, "mountPath": inside} for name, (inside, _) in paths.items()]
    return mounts, [{"name": name, "hostPath": {"path": outside}} for name, (_, outside) in paths.items()]


def test_gpus_come_shuffled_and_numbered_from_zero_with_their_faults(sandbox, node):
    name = node(gpus=16, faults={3: "stuck-bit"})
    sandbox.set_fault(name, 5, Fault.HANG)
    truth = uuids(sandbox, name)
    cards = Pod(sandbox, name, gpuwb_container(SHOW_GPUS, gpus=16)).printed()
    seen = [card["gpu"]["uuid"] for card in cards]
    assert seen != truth
    assert sorted(seen) == sorted(truth)
    assert [card["gpu"]["index"] for card in cards] == list(range(16))
    faults = {card["gpu"]["uuid"]: card["fault"] for card in cards if "fault" in card}
    assert faults == {truth[3]: "stuck-bit", truth[5]: "hang"}


def test_a_withdrawn_gpu_is_never_handed_out(sandbox, node):
    name = node(gpus=8)
    for index in range(7):
        sandbox.set_health(name, index, False)
    assert Pod(sandbox, name, gpuwb_container(SHOW_GPUS, gpus=1)).uuids() == uuids(sandbox, name)[7:]


def test_a_pod_that_skips_the_scheduler_is_rejected_by_a_full_node(sandbox, node):
    Pod(sandbox, name := node(), tenant_container(gpus=1)).running()
    status = Pod(sandbox, name, tenant_container(gpus=2), nodeName=name).ended()
    assert (status["phase"], status["reason"]) == ("Failed", "UnexpectedAdmissionError")
    assert "Requested: 2, Available: 1" in status["message"]


@pytest.mark.parametrize("ending", ["deleted", "forced", "finished"])
def test_a_waiting_pod_gets_the_gpus_that_a_tenant_lets_go(sandbox, node, ending):
    tenant = Pod(sandbox, name := node(), tenant_container(gpus=2)).running()
    waiting = Pod(sandbox, name, gpuwb_container(SHOW_GPUS, gpus=2))
    if ending == "finished":
        sandbox.api.patch(f"{tenant.path}/status", {"status": {"phase": "Succeeded"}})
    else:
        sandbox.api.delete(tenant.path, grace_s=0 if ending == "forced" else None)
    assert [card.get("busy") for card in waiting.printed()] == [None, None]


def test_a_tenant_preempts_a_test(sandbox, node):
    test = Pod(sandbox, name := node(), tenant_container(gpus=2), priorityClassName=keys.PRIORITY_CLASS).running()
    Pod(sandbox, name, tenant_container(gpus=1)).running()
    wait_for(lambda: test.read() is None)


def test_an_init_container_has_the_gpus_that_the_later_containers_get(sandbox, node):
    check, first, second = (gpuwb_container(SHOW_GPUS, name=n, gpus=g) for n, g in (("check", 3), ("a", 1), ("b", 2)))
    pod = Pod(sandbox, node(gpus=8), first, second, initContainers=[check])
    assert pod.uuids(container="check") == pod.uuids(container="a") + pod.uuids(container="b")


def test_time_slicing_hands_out_a_gpu_that_is_in_use(sandbox, node):
    Pod(sandbox, name := node(gpus=1, replicas=4), tenant_container(gpus=1)).running()
    [card] = Pod(sandbox, name, gpuwb_container(SHOW_GPUS, gpus=2)).printed()
    assert card["busy"]


@pytest.mark.parametrize("route", ["runtime class", "mount", "annotation", "gke", "amd"])
def test_a_withdrawn_gpu_is_reached_by_its_platforms_route(sandbox, node, route):
    shapes = {"gke": {"labels": {"cloud.google.com/gke-accelerator": "nvidia-l4"}}, "amd": {"model": MI300X}}
    name = node(gpus=4, **shapes.get(route, {}))
    sandbox.set_health(name, 2, False)
    wanted = uuids(sandbox, name)[2]
    annotation = {"nvidia.cdi.k8s.io/container.main": f"k8s.device-plugin.nvidia.com/gpu={wanted}"}
    variable, paths, container, pod = {
        "runtime class": ("NVIDIA_VISIBLE_DEVICES", {}, {}, {"runtimeClassName": "nvidia"}),
        "mount": ("UNUSED", {"gpu": (f"/var/run/nvidia-container-devices/{wanted}", "/dev/null")}, {}, {}),
        "annotation": ("UNUSED", {}, {}, {"annotations": annotation}),
        "gke": ("CUDA_VISIBLE_DEVICES", {"lib": ("/usr/local/nvidia", "/home/kubernetes/bin/nvidia")}, PRIVILEGED, {}),
        "amd": ("ROCR_VISIBLE_DEVICES", {"kfd": ("/dev/kfd",) * 2, "dri": ("/dev/dri",) * 2}, PRIVILEGED, {}),
    }[route]
    mounts, volumes = host_paths(**paths)
    main = gpuwb_container(SHOW_GPUS, env=[{"name": variable, "value": wanted}], mounts=mounts, **container)
    assert Pod(sandbox, name, main, volumes=volumes, **pod).uuids() == [wanted]


def test_half_a_route_reaches_nothing(sandbox, node):
    every = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}]
    mounts, volumes = host_paths(kfd=("/dev/kfd",) * 2, dri=("/dev/dri",) * 2)
    management = {"nvidia.cdi.k8s.io/container.main": "management.nvidia.com/gpu=all"}
    pods = [
        Pod(sandbox, name := node(), gpuwb_container(SHOW_GPUS, env=every)),
        Pod(sandbox, name, gpuwb_container(SHOW_GPUS), annotations=management),
        Pod(sandbox, node(model=MI300X), gpuwb_container(SHOW_GPUS, mounts=mounts), volumes=volumes),
    ]
    assert [pod.printed() for pod in pods] == [[], [], []]


def test_a_route_past_the_accounting_finds_a_tenants_gpu_busy(sandbox, node):
    Pod(sandbox, name := node(), tenant_container(gpus=1)).running()
    main = gpuwb_container(SHOW_GPUS, env=[{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}])
    cards = Pod(sandbox, name, main, runtimeClassName="nvidia").printed()
    assert sorted(card.get("busy", False) for card in cards) == [False, True]


def test_a_gpu_or_node_that_does_not_exist_is_named(sandbox, node):
    name = node()
    with pytest.raises(UsageError, match="there is no GPU 2"):
        sandbox.set_fault(name, 2, Fault.HANG)
    with pytest.raises(UsageError, match="there is no GPU -1"):
        sandbox.set_health(name, -1, False)
    with pytest.raises(UsageError, match=f"Did you mean '{name}'"):
        sandbox.gpus(f"{name}x")
    with pytest.raises(UsageError, match="already"):
        node(name=name)


def test_the_sim_back_end_in_a_pod_finds_the_gpus_that_it_was_given(sandbox, node):
    name = node(gpus=3, model=MI300X)
    sandbox.set_health(name, 0, False)
    command = ["gpuwb", "check", "quick", "--device", "sim", "-o", "json"]
    pod = Pod(sandbox, name, tenant_container(gpus=2, vendor="amd", command=command))
    assert pod.ended()["phase"] == "Succeeded", pod.log()
    assert [uuid in pod.log() for uuid in uuids(sandbox, name)] == [False, True, True]
