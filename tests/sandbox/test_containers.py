"""The agent as a kubelet: what a container is given, and how its life is reported."""

import os
import signal
import subprocess

import psutil
import pytest

from gpuwb.cluster.client.api import ApiError
from tests.sandbox.pods import SLEEP, Pod, gpuwb_container, is_alive, tenant_container
from tests.waiting import wait_for

CONFIG_MAPS = "/api/v1/namespaces/default/configmaps"
WITH_WORKER = "subprocess.Popen(['sleep', '300'], start_new_session=True, env={}); " + SLEEP


def test_a_job_runs_the_real_command_to_completion(sandbox, node):
    container = tenant_container(gpus=1, command=["gpuwb", "--version"])
    pod = {"nodeSelector": {"kubernetes.io/hostname": (name := node())}, "restartPolicy": "Never"}
    jobs = "/apis/batch/v1/namespaces/default/jobs"
    job = {"metadata": {"name": name}, "spec": {"template": {"spec": {**pod, "containers": [container]}}}}
    sandbox.api.create(jobs, job)
    wait_for(lambda: sandbox.api.get(f"{jobs}/{name}", dict)["status"].get("succeeded"))
    [made] = sandbox.api.items("/api/v1/namespaces/default/pods", dict, {"labelSelector": f"job-name={name}"})
    log = sandbox.api.send("GET", f"/api/v1/namespaces/default/pods/{made['metadata']['name']}/log")
    assert log.data.startswith(b"gpuwb")


def test_a_container_has_only_its_own_environment_expanded_as_by_a_kubelet(sandbox, node):
    env = [
        {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        {"name": "UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
        {"name": "TEXT", "value": "$(NODE) $$(NODE) $(LATER) $5 $$$$"},
        {"name": "LATER", "value": "x" * 100_000},
    ]
    script = "print(json.dumps([dict(os.environ), sys.argv[1:]]))"
    pod = Pod(sandbox, name := node(), gpuwb_container(script, env=env, args=["--node=$(NODE)", "/script/a", "/other"]))
    seen, arguments = pod.printed()
    assert seen["TEXT"] == f"{name} $(NODE) $(LATER) $5 $$"
    assert seen["UID"] == pod.read()["metadata"]["uid"]
    assert len(seen["LATER"]) == 100_000
    assert arguments == [f"--node={name}", f"{seen['GPUWB_POD_ROOT']}/script/a", "/other"]
    assert seen["HOME"].startswith(seen["GPUWB_POD_ROOT"])
    ours = ("GPUWB_POD_ROOT", "GPUWB_SIM_GPUS", "KUBERNETES_SERVICE_", "PYTHON", "PATH", "HOME", "LC_CTYPE")
    assert {key for key in seen if not key.startswith(ours)} == {"NODE", "UID", "TEXT", "LATER"}


def test_a_container_is_its_service_account_bound_to_its_node(sandbox, node):
    script = """
    from gpuwb.cluster.client.api import Api
    from gpuwb.cluster.client.credentials import find_credentials
    review = Api(find_credentials()).send("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", body={})
    print(review.data.decode())
    """
    user = Pod(sandbox, name := node(), gpuwb_container(script)).printed()["status"]["userInfo"]
    assert user["username"] == "system:serviceaccount:default:default"
    assert user["extra"]["authentication.kubernetes.io/node-name"] == [name]


@pytest.mark.parametrize(("image", "status"), [("gpuwb-node", 1), ("gpuwb-workbench", 0)])
def test_only_the_workbench_image_has_plotly_even_in_a_worker(sandbox, node, image, status):
    script = "print(subprocess.run([sys.executable, '-c', 'import plotly'], capture_output=True).returncode)"
    assert Pod(sandbox, node(), gpuwb_container(script, image=image)).printed() == status


def test_a_config_map_is_waited_for_and_its_edits_arrive(sandbox, node):
    script = """
    file = pathlib.Path(os.environ["FILE"])
    print(file.read_text())
    while file.read_text() == "ready":
        time.sleep(0.05)
    print(file.read_text())
    """
    mounts, env = [{"name": "config", "mountPath": "/etc/test"}], [{"name": "FILE", "value": "/etc/test/key"}]
    volumes = [{"name": "config", "configMap": {"name": (name := node())}}]
    pod = Pod(sandbox, name, gpuwb_container(script, mounts=mounts, env=env), volumes=volumes)
    assert pod.state("waiting")["message"] == f'configmap "{name}" not found'
    sandbox.api.create(CONFIG_MAPS, {"metadata": {"name": name}, "data": {"key": "ready"}})
    pod.ready()
    sandbox.api.patch(f"{CONFIG_MAPS}/{name}", {"data": {"key": "edited"}})
    pod.ended()
    assert pod.log() == "ready\nedited\n"


@pytest.mark.parametrize("source", ["hostPath", "persistentVolumeClaim"])
def test_a_lasting_volume_outlives_its_pod_inside_the_sandbox(sandbox, node, tmp_path, source):
    name = node()
    sources = {"hostPath": {"path": str(tmp_path / "host")}, "persistentVolumeClaim": {"claimName": name}}
    script = "f = open(sys.argv[1], 'a+'); f.write('x'); f.flush(); print(f.tell())"
    container = gpuwb_container(script, args=["/data/file"], mounts=[{"name": "data", "mountPath": "/data"}])
    volumes = [{"name": "data", source: sources[source]}]
    assert [Pod(sandbox, name, container, volumes=volumes, nodeName=name).printed() for _ in range(2)] == [1, 2]
    assert not (tmp_path / "host").exists()


def test_a_secret_reaches_the_environment(sandbox, node):
    name = node()
    sandbox.api.create("/api/v1/namespaces/default/secrets", {"metadata": {"name": name}, "stringData": {"KEY": "v"}})
    env = [{"name": "ONE", "valueFrom": {"secretKeyRef": {"name": name, "key": "KEY"}}}]
    script = "print(json.dumps([os.environ['ONE'], os.environ['ALL_KEY']]))"
    container = gpuwb_container(script, env=env, envFrom=[{"prefix": "ALL_", "secretRef": {"name": name}}])
    assert Pod(sandbox, name, container).printed() == ["v", "v"]


def test_the_exit_code_and_the_end_of_the_termination_message_are_reported(sandbox, node):
    script = "open(os.environ['GPUWB_POD_ROOT'] + '/dev/termination-log', 'w').write('a' * 9000 + 'z'); os._exit(3)"
    pod = Pod(sandbox, node(), gpuwb_container(script))
    ended = pod.state("terminated")
    assert (ended["exitCode"], ended["reason"], ended["message"]) == (3, "Error", "a" * 4095 + "z")
    assert pod.status()["phase"] == "Failed"


def test_a_pods_containers_share_the_room_for_messages(sandbox, node):
    script = "open(os.environ['GPUWB_POD_ROOT'] + '/dev/termination-log', 'w').write('a' * 4000)"
    others = (tenant_container(name=f"other-{number}") for number in range(11))
    assert Pod(sandbox, node(), gpuwb_container(script), *others).state("terminated")["message"] == "a" * 1024


def test_the_log_stands_in_for_a_missing_message_when_asked(sandbox, node):
    container = gpuwb_container("print('why'); os._exit(1)", terminationMessagePolicy="FallbackToLogsOnError")
    assert Pod(sandbox, node(), container).state("terminated")["message"] == "why\n"


def test_killing_the_main_process_ends_its_workers_and_gives_137(sandbox, node):
    pod = Pod(sandbox, node(), gpuwb_container(WITH_WORKER)).ready()
    main, worker = pod.processes()
    os.kill(main.pid, signal.SIGKILL)
    assert pod.state("terminated")["exitCode"] == 137
    assert not is_alive(worker)
    assert sandbox.pod_pid("default", pod.name) is None


def test_deletion_sends_sigterm_then_sigkill_and_reports_before_the_pod_goes(sandbox, node):
    script = "signal.signal(signal.SIGTERM, lambda *_: print('asked to stop')); " + SLEEP
    pod = Pod(sandbox, node(), gpuwb_container(script)).ready()
    sandbox.api.patch(pod.path, {"metadata": {"finalizers": ["example.com/hold"]}})
    sandbox.api.delete(pod.path, grace_s=2)
    assert pod.state("terminated")["exitCode"] == 137
    assert pod.log() == "ready\nasked to stop\n"
    sandbox.api.patch(pod.path, {"metadata": {"finalizers": None}})
    wait_for(lambda: pod.read() is None)


def test_a_forced_deletion_kills_every_process(sandbox, node):
    pod = Pod(sandbox, node(), gpuwb_container(WITH_WORKER)).ready()
    processes = pod.processes()
    sandbox.api.delete(pod.path, grace_s=0)
    wait_for(lambda: not any(map(is_alive, processes)))


def test_a_pod_fails_at_its_deadline(sandbox, node):
    status = Pod(sandbox, node(), gpuwb_container(SLEEP), activeDeadlineSeconds=1).ended()
    assert (status["phase"], status["reason"]) == ("Failed", "DeadlineExceeded")
    assert status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 143


def test_any_other_container_is_running_but_never_executed(sandbox, node, tmp_path):
    pod = Pod(sandbox, node(), tenant_container(command=["touch", str(tmp_path / "executed")])).running()
    assert sandbox.pod_pid("default", pod.name) is None
    assert pod.log() == ""
    sandbox.api.delete(pod.path)
    wait_for(lambda: pod.read() is None)
    assert not (tmp_path / "executed").exists()


def test_an_unpullable_image_stays_pending(sandbox, node):
    pod = Pod(sandbox, node(), gpuwb_container(SLEEP, image="unpullable"))
    wait_for(lambda: pod.state("waiting")["reason"] == "ImagePullBackOff")
    assert pod.status()["phase"] == "Pending"
    with pytest.raises(ApiError, match="waiting to start"):
        pod.log()
    sandbox.api.delete(pod.path)
    wait_for(lambda: pod.read() is None)


def test_a_failed_init_container_holds_back_a_pod_that_never_restarts(sandbox, node):
    pod = Pod(sandbox, node(), tenant_container(), initContainers=[gpuwb_container("os._exit(1)", name="check")])
    assert pod.ended()["phase"] == "Failed"
    assert pod.state("waiting")["reason"] == "PodInitializing"


def test_an_init_container_is_tried_again_with_its_empty_dir_kept(sandbox, node):
    script = "first = not os.path.exists(sys.argv[1]); open(sys.argv[1], 'w'); print(first); os._exit(first)"
    check = gpuwb_container(script, name="check", args=["/latch/x"], mounts=[{"name": "latch", "mountPath": "/latch"}])
    more = {"initContainers": [check], "restartPolicy": "Always", "volumes": [{"name": "latch", "emptyDir": {}}]}
    pod = Pod(sandbox, node(), tenant_container(), **more).running()
    [status] = pod.status()["initContainerStatuses"]
    assert (status["restartCount"], status["lastState"]["terminated"]["exitCode"]) == (1, 1)
    assert (pod.log(container="check", previous="true"), pod.log(container="check")) == ("True\n", "False\n")


def test_a_sidecar_runs_beside_the_main_container_and_is_stopped_after_it(sandbox, node):
    sidecar = gpuwb_container(SLEEP, name="side", restartPolicy="Always")
    status = Pod(sandbox, node(), gpuwb_container("pass"), initContainers=[sidecar]).ended()
    assert status["phase"] == "Succeeded"
    assert status["initContainerStatuses"][0]["state"]["terminated"]["exitCode"] == 143


def test_kubectl_follows_the_tail_of_a_log_to_its_end(sandbox, node, programs):
    script = "signal.signal(signal.SIGUSR1, lambda *_: (print('last'), os._exit(0))); print('first'); " + SLEEP
    pod = Pod(sandbox, node(), gpuwb_container(script)).ready()
    command = [programs.kubectl, "--kubeconfig", sandbox.kubeconfig, "--cache-dir=", "logs", "-f", "--tail=1", pod.name]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as kubectl:
        assert kubectl.stdout.readline() == "ready\n"
        psutil.Process(sandbox.pod_pid("default", pod.name)).send_signal(signal.SIGUSR1)
        assert kubectl.stdout.read() == "last\n"
    assert kubectl.returncode == 0


def test_a_quota_refuses_a_pod(sandbox, node):
    name, api = node(), sandbox.api
    namespace = f"/api/v1/namespaces/{name}"
    api.create("/api/v1/namespaces", {"metadata": {"name": name}})
    quota = {"metadata": {"name": "gpus"}, "spec": {"hard": {"requests.nvidia.com/gpu": 1}}}
    api.create(f"{namespace}/resourcequotas", quota)
    wait_for(lambda: api.get(f"{namespace}/resourcequotas/gpus", dict)["status"].get("used"))
    wait_for(lambda: api.find(f"{namespace}/serviceaccounts/default", dict))
    with pytest.raises(ApiError, match="exceeded quota"):
        api.create(f"{namespace}/pods", {"metadata": {"name": "p"}, "spec": {"containers": [tenant_container(gpus=2)]}})
