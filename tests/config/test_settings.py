import gzip
import json
import socket

import pytest

import gpuwb
from gpuwb.model.gpus.flavours import flavour_for
from tests.commands import gpuwb as run
from tests.commands import refusal
from tests.conftest import MI300X
from tests.waiting import wait_for


@pytest.fixture
def settings(home):
    home.mkdir(exist_ok=True)
    return (home / "settings.yaml").write_text


def test_an_argument_beats_the_environment_which_beats_the_file(wb, settings, monkeypatch):
    settings("Namespace: from-file\ncontext: gpuwb-sandbox")
    assert "namespace from-file" in repr(gpuwb.connect())
    monkeypatch.setenv("GPUWB_NAMESPACE", "from-variable")
    assert "namespace from-variable" in repr(gpuwb.connect())
    assert "namespace given" in repr(gpuwb.connect(namespace="given"))
    settings("context: elsewhere")
    with pytest.raises(gpuwb.UsageError, match="no context 'elsewhere'"):
        gpuwb.connect()
    settings("imgae: x")
    with pytest.raises(gpuwb.UsageError, match=r"settings\.yaml.*Did you mean 'image'"):
        gpuwb.connect()


def test_each_node_of_a_pool_gets_its_own_flavour_and_the_pod_settings(wb, node, view, settings):
    settings("image: reg/gpuwb-node:{flavour}\npull_secrets: [key]\ntolerate: special=gpu:NoSchedule")
    pool = {"cloud.google.com/gke-nodepool": "flavours"}

    def nvidia(driver, major):
        labels = {"nvidia.com/cuda.driver-version.full": driver, "nvidia.com/gpu.compute.major": major}
        return node(gpus=1, labels=pool | labels, faults={0: "hang"}, taints=["special=gpu:NoSchedule"])

    expected = {nvidia("580.65.06", "9"): "cuda13", nvidia("580.65.06", "7"): "cuda12", nvidia("550.90", "9"): "cuda12"}
    expected[node(gpus=1, model=MI300X, labels=pool, faults={0: "hang"})] = "rocm"
    node(gpus=1)
    campaign = wb.test("mem", pool="flavours")
    pods = {name: wait_for(lambda name=name: view.of(name, "pods"))[0]["spec"] for name in expected}
    assert set(campaign.cancel().table()["node"]) == expected.keys()
    for name, flavour in expected.items():
        assert pods[name]["containers"][0]["image"] == f"reg/gpuwb-node:{flavour}"
        assert pods[name]["imagePullSecrets"] == [{"name": "key"}]


@pytest.mark.parametrize(
    ("capability", "driver", "flavour"), [(7.5, "580.1", "cuda13"), (9.0, None, "cuda12"), (None, "590.1", "cuda12")]
)
def test_whatever_is_unknown_takes_cuda_12(capability, driver, flavour):
    assert flavour_for("nvidia", capability, driver) == flavour


def test_with_no_image_the_message_gives_the_two_commands(wb, node, view):
    name, system = node(), "/api/v1/namespaces/kube-system"
    view.api.patch(system, {"metadata": {"labels": {"gpuwb/sandbox": None}}})
    try:
        with pytest.raises(gpuwb.UsageError, match=r"docker build .*docker push"):
            gpuwb.connect().test(nodes=name)
        # Outside the sandbox, simulated results set no mark.
        assert gpuwb.connect(image="any").test("mem", nodes=name, device="sim").wait().verdict != "pass"
        assert "gpuwb/verdict" not in view.labels(name)
    finally:
        view.api.patch(system, {"metadata": {"labels": {"gpuwb/sandbox": "true"}}})


@pytest.fixture
def s3(monkeypatch):
    from moto.server import ThreadedMotoServer

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    settings = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    for name, value in (settings | {"EC2_METADATA_DISABLED": "true", "DEFAULT_REGION": "us-east-1"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    import boto3

    yield boto3.client("s3")
    server.stop()


def test_reports_and_records_are_published_to_a_bucket(s3):
    s3.create_bucket(Bucket="results")
    done = run(
        "run", "mem", "--local", "--device", "sim", "--report", "r.html", "--publish", "s3://results/a", "-o", "json"
    )
    record = f"a/records/{json.loads(done.stdout)[0]['run']}.json.gz"
    stored = {item["Key"] for item in s3.list_objects(Bucket="results")["Contents"]}
    assert stored == {"a/reports/r.html", "a/reports/r.ipynb", record}
    assert json.loads(gzip.decompress(s3.get_object(Bucket="results", Key=record)["Body"].read()))["format"] == 1


def test_a_failed_upload_changes_no_verdict_and_a_folder_works_too(s3, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("GPUWB_PUBLISH", "s3://no-such-bucket")
    assert gpuwb.local().test("mem", device="sim", gpus=0).wait().exit_status == 0
    assert "cannot publish to s3://no-such-bucket" in caplog.text
    monkeypatch.setenv("GPUWB_PUBLISH", str(tmp_path / "out"))
    gpuwb.local().test("mem", device="sim", gpus=0).wait()
    assert len(list((tmp_path / "out" / "records").iterdir())) == 1
    monkeypatch.setenv("GPUWB_PUBLISH", "s4://bucket")
    with pytest.raises(gpuwb.UsageError, match="give a folder"):
        gpuwb.local().test("mem", device="sim")


def test_credentials_in_a_url_reach_no_manifest_and_no_message(monkeypatch):
    monkeypatch.setenv("GPUWB_PROMETHEUS", "https://user:SECRET@prometheus.example")
    assert "SECRET" not in refusal("manifest", "watcher")
    assert "SECRET" not in refusal("run", "--local", "--device", "sim", "--publish", "s4://bucket?sig=SECRET")


def test_a_report_never_replaces_someones_notebook(tmp_path):
    (tmp_path / "mine.ipynb").write_text('{"metadata": {}}')
    assert "would overwrite a notebook" in refusal("run", "--local", "--device", "sim", "--report", "mine.html")
