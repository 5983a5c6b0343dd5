"""Listing, labelling and campaigns at fleet scale, on the sandbox's real API server, each beside its peers.

python -m benchmarks.fleet listings [NODES]     # with 4 pods and 10 Events for each node; also labels them
python -m benchmarks.fleet campaign [NODES]
"""

import json
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd
import urllib3

import gpuwb
from benchmarks import fleet_objects
from benchmarks.usage import cost
from gpuwb.campaign.execution.launching import Launcher
from gpuwb.campaign.planning.planner import plan_nodes
from gpuwb.cluster.client.api import EVENTS, JOBS, LEASES, NODES, PODS, Api
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.informer import Informer
from gpuwb.cluster.client.objects import Job, Pod
from gpuwb.cluster.jobs import leases
from gpuwb.cluster.jobs.job import JOB_NAME_LABEL, JobPayload, PodSettings, job_manifest
from gpuwb.cluster.jobs.queries import delete_job
from gpuwb.cluster.nodes.queries import each_node
from gpuwb.cluster.nodes.tenants import Tenants
from gpuwb.cluster.results.record_store import deposit
from gpuwb.config.options import Options
from gpuwb.model.results.records import Origin
from gpuwb.model.results.verdicts import Verdict
from gpuwb.sandbox.control import Sandbox
from gpuwb.sandbox.control_plane.programs import find_programs
from gpuwb.workbench.options.campaign import request_for

_RESOURCES = {"nodes": NODES, "pods": PODS, "events": EVENTS}
# With the number of runs. A quick one is easily disturbed.
_METHODS = {"raw fetch": 3, "raw, gzip": 3, "gpuwb": 3, "typed models": 1, "kubectl": 1}


@contextmanager
def empty_sandbox() -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory() as folder, Sandbox.start([], folder=Path(folder) / "sandbox") as sandbox:
        os.environ |= {"KUBECONFIG": str(sandbox.kubeconfig), "GPUWB_HOME": folder}
        yield sandbox


def _in_parallel(action: Callable[[Any], object], items: Iterable[Any]) -> None:
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(action, items))


def _timed(action: Callable[[], object]) -> float:
    began = time.monotonic()
    action()
    return time.monotonic() - began


def add_nodes(api: Api, count: int) -> list[str]:
    names = [f"gpu-{number:05}" for number in range(count)]
    _in_parallel(lambda name: api.create(NODES.path(), fleet_objects.node(name)), names)
    return names


def listings(count: int = 5000) -> None:
    with empty_sandbox() as sandbox:
        api, names = sandbox.api, add_nodes(sandbox.api, count)
        _labelling(api, names)
        _in_parallel(
            lambda n: api.create(PODS.path("default"), fleet_objects.pod(n, names[n % count])), range(4 * count)
        )
        _in_parallel(
            lambda n: api.create(EVENTS.path("default"), fleet_objects.event(n, names[n % count])), range(10 * count)
        )
        print(f"{'listing':8}{'method':14}{'rows':>7}{'wall s':>8}{'CPU s':>8}{'+MiB':>7}{'CPU / gpuwb':>13}")
        for kind in _RESOURCES:
            found = {method: _median_run(kind, method) for method in _METHODS}
            for method, (rows, wall, cpu, megabytes) in found.items():
                ratio = cpu / found["gpuwb"][2]
                print(f"{kind:8}{method:14}{rows:7}{wall:8.2f}{cpu:8.2f}{megabytes:7.0f}{ratio:13.1f}", flush=True)


def _median_run(kind: str, method: str) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.fleet", "list-once", kind, method]
    runs: list[list[float]] = [json.loads(subprocess.check_output(command)) for _ in range(_METHODS[method])]
    return sorted(runs, key=lambda run: run[2])[len(runs) // 2]


def _discard(answer: urllib3.BaseHTTPResponse) -> int:
    """A raw fetch: every byte is read, and no row is made."""
    if answer.status != 200:
        raise SystemExit(f"the API server answered {answer.status}")
    for _ in answer.stream(1 << 20, decode_content=True):
        pass
    return 0


def list_once(kind: str, method: str) -> None:
    """In a process of its own, with every import done before the clock starts. A table of nodes needs the pods too."""
    workbench, kinds = gpuwb.connect(), ["nodes", "pods"] if kind == "nodes" else [kind]
    api, kubectl = Cluster.open(None, None).api, find_programs().kubectl
    from kubernetes import client, config

    config.load_kube_config()
    core = client.CoreV1Api()
    typed = {
        "nodes": core.list_node,
        "pods": core.list_pod_for_all_namespaces,
        "events": core.list_event_for_all_namespaces,
    }

    def raw(kind: str) -> int:
        return _discard(api.send("GET", _RESOURCES[kind].path(), stream=True))

    def gzipped(kind: str) -> int:
        url = api.credentials.server + _RESOURCES[kind].path()
        headers = {"Accept-Encoding": "gzip", "Authorization": api.credentials.authorization(False) or ""}
        return _discard(api.credentials.pool.request("GET", url, headers=headers, preload_content=False))

    def by_models(kind: str) -> int:
        return len(pd.DataFrame((item.metadata.name, item.metadata.creation_timestamp) for item in typed[kind]().items))

    def by_kubectl(kind: str) -> int:
        items = json.loads(subprocess.check_output([str(kubectl), "get", kind, "-A", "-o", "json"]))["items"]
        return len(pd.DataFrame((item["metadata"]["name"], item["metadata"]["creationTimestamp"]) for item in items))

    ours = {"nodes": workbench.nodes, "pods": workbench.pods, "events": workbench.kubernetes_events}
    peers = {"raw fetch": raw, "raw, gzip": gzipped, "typed models": by_models, "kubectl": by_kubectl}

    def listing() -> int:
        rows, *_ = [len(ours[kind]())] if method == "gpuwb" else map(peers[method], kinds)
        return rows

    print(json.dumps(cost(listing)))


def _labelling(api: Api, names: list[str]) -> None:
    def bare(value: str) -> None:
        _in_parallel(lambda name: api.patch(NODES.path(name=name), {"metadata": {"labels": {"round": value}}}), names)

    workbench, times = gpuwb.connect(), Counter[str]()
    # The first patch of a node is the dearest, and the order is balanced against drift.
    bare("warm")
    for value, method in enumerate(("bare", "gpuwb", "gpuwb", "bare")):
        label = bare if method == "bare" else lambda value: workbench.label(names, {"round": value})
        times[method] += _timed(lambda: label(str(value))) / 2  # noqa: B023
    ratio = times["gpuwb"] / times["bare"]
    print(f"labelling {len(names)}: gpuwb {times['gpuwb']:.1f} s, bare {times['bare']:.1f} s, ratio {ratio:.2f}")


class _InstantAgent:
    """Completes each bound pod at once. For a campaign's it first does what the runner would: the record, the Lease."""

    def __init__(self, cluster: Cluster, assignments: dict[str, JobPayload]) -> None:
        self._cluster, self._assignments = cluster, assignments
        self._pool, self._seen = ThreadPoolExecutor(8), set[str]()
        Informer(cluster.api, cluster.path(PODS), Pod, self._on_pod).start()

    def _on_pod(self, pod: Pod, deleted: bool) -> None:
        if pod.spec.node_name and pod.metadata.uid not in self._seen:
            self._seen.add(pod.metadata.uid)
            self._pool.submit(self._complete, pod)

    def _complete(self, pod: Pod) -> None:
        cluster = self._cluster
        if payload := self._assignments.get(pod.metadata.labels[JOB_NAME_LABEL]):
            deposit(cluster, payload.specs[0].untested(Verdict.SKIPPED, "a benchmark", origin=Origin.RUNNER))
            cluster.api.delete(cluster.path(LEASES, payload.node))
        cluster.api.patch(cluster.path(PODS, pod.metadata.name, "status"), {"status": {"phase": "Succeeded"}})


def _assignments(cluster: Cluster, name: str) -> list[JobPayload]:
    request = request_for(Options(recipe="mem", campaign=name), cluster.read_config)
    plan = plan_nodes(cluster, request, each_node(cluster.api), Tenants(), {})
    return [Launcher(cluster, plan, None).payload(step, None) for step in plan.steps]


def _create_job(cluster: Cluster, payload: JobPayload) -> None:
    manifest = job_manifest(payload, PodSettings(image="any"), {"nvidia.com/gpu": 8}, fleet_objects.TOLERATIONS)
    cluster.api.create(cluster.path(JOBS), manifest)


def _bare_jobs(cluster: Cluster, assignments: list[JobPayload]) -> None:
    left, finished = {item.job for item in assignments}, threading.Event()

    def on_job(job: Job, _: bool) -> None:
        if job.status.succeeded:
            left.discard(job.metadata.name)
        if not left:
            finished.set()

    Informer(cluster.api, cluster.path(JOBS), Job, on_job).start()
    _in_parallel(lambda payload: _create_job(cluster, payload), assignments)
    finished.wait()


def _bare_writes(cluster: Cluster, assignments: list[JobPayload]) -> None:
    """What any campaign must write for each node, with nothing planned, checked, read back or stored."""
    left, deleted = {item.job for item in assignments}, queue.SimpleQueue[Future[None]]()

    def start(payload: JobPayload) -> None:
        leases.acquire(cluster, payload)
        _create_job(cluster, payload)

    def on_pod(pod: Pod, _: bool) -> None:
        if pod.finished and (job := pod.metadata.labels[JOB_NAME_LABEL]) in left:
            left.remove(job)
            deleted.put(pool.submit(delete_job, cluster, job))

    with ThreadPoolExecutor(8) as pool:
        Informer(cluster.api, cluster.path(PODS), Pod, on_pod).start()
        _in_parallel(start, assignments)
        for _ in assignments:
            deleted.get().result()


@contextmanager
def _fleet(count: int, *, with_records: bool) -> Iterator[tuple[Cluster, list[JobPayload]]]:
    with empty_sandbox() as sandbox:
        add_nodes(sandbox.api, count)
        cluster = Cluster(sandbox.api, "gpuwb")
        assignments = _assignments(cluster, "bench")
        _InstantAgent(cluster, {item.job: item for item in assignments} if with_records else {})
        yield cluster, assignments


def _bare_seconds(count: int) -> float:
    with _fleet(count, with_records=False) as (cluster, assignments):
        seconds = _timed(lambda: _bare_jobs(cluster, assignments))
    print(f"{count} bare Jobs: {seconds:.1f} s", flush=True)
    return seconds


def _writes_seconds(count: int) -> float:
    with _fleet(count, with_records=True) as (cluster, assignments):
        seconds = _timed(lambda: _bare_writes(cluster, assignments))
    print(f"{count} bare Jobs, each with its Lease, record and deletion: {seconds:.1f} s", flush=True)
    return seconds


def _campaign_seconds(count: int) -> float:
    with _fleet(count, with_records=True):
        printed = subprocess.check_output([sys.executable, "-m", "benchmarks.fleet", "campaign-once"])
    seconds, calls = json.loads(printed)
    print(f"campaign over {count} nodes: {seconds:.1f} s, {sum(calls.values())} calls: {calls}", flush=True)
    return float(seconds)


def campaign(count: int = 2000) -> None:
    # The order is balanced against drift.
    runs, seconds = (_bare_seconds, _writes_seconds, _campaign_seconds), Counter[object]()
    for run in (*runs, *reversed(runs)):
        seconds[run] += run(count)
    bare, writes, ours = map(seconds.__getitem__, runs)
    print(f"ratio of the means {ours / bare:.2f} (target: 1.2); of the writes alone {writes / bare:.2f}")
    _campaign_seconds(count // 4)


def campaign_once() -> None:
    calls, send = Counter[str](), Api.send

    def counted(self: Api, method: str, path: str, **options: Any) -> Any:
        *_, kind = "other", *re.findall("nodes|pods|jobs|leases|events|configmaps|serviceaccounts|namespaces", path)
        calls[f"{method} {kind}"] += 1
        return send(self, method, path, **options)

    Api.send = counted  # type: ignore[method-assign]
    workbench, began = gpuwb.connect(), time.monotonic()
    result = workbench.test("mem", campaign="bench", max_nodes=100_000).wait()
    seconds = time.monotonic() - began
    if set(result.table()["reason"]) != {"a benchmark"}:
        raise SystemExit(f"not every node ran: {set(result.table()['reason'])}")
    print(msgspec.json.encode([seconds, calls]).decode())


if __name__ == "__main__":
    parts: dict[str, Callable[..., None]] = {
        "listings": listings,
        "list-once": list_once,
        "campaign": campaign,
        "campaign-once": campaign_once,
    }
    parts[sys.argv[1]](*(int(word) if word.isdecimal() else word for word in sys.argv[2:]))
