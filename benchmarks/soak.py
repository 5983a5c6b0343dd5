"""Run `gpuwb watch --interval 1` over a flapping fleet, and check that nothing about it grows with time.

python -m benchmarks.soak [--minutes 25] [--seed 0]

The watcher also tests new nodes, sweeps, notifies a webhook and publishes its history.
Each round has the same kinds of flapping and ends at rest, where the watcher is measured. Rounds wait on conditions
and costs are taken for each poll or test, so a busy machine means fewer rounds and the same verdict.
"""

import argparse
import contextlib
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

import gpuwb
from gpuwb.cluster.client import keys
from gpuwb.cluster.install.resources import install
from gpuwb.model.gpus.simulated import Fault
from gpuwb.model.nodes.taints import UNTESTED
from gpuwb.sandbox.control import Sandbox
from gpuwb.sandbox.fleet import FleetNode
from gpuwb.sandbox.kubelet.exporters import EXPORTERS
from gpuwb.workbench.facade import Workbench
from gpuwb.workbench.handles.watch import MOST_REPORTS
from tests.notifications.receivers import Receivers

Sample = dict[str, float]

_NVIDIA, _AMD = "NVIDIA L4", "AMD Instinct MI300X"
_FLEET = [
    FleetNode(name="nvidia-1", model=_NVIDIA, gpus=2, faults={1: Fault.STUCK_BIT}),
    FleetNode(name="amd-1", model=_AMD, gpus=2, faults={1: Fault.STUCK_BIT}),
    FleetNode(name="nvidia-fast", model=_NVIDIA, gpus=2),
    FleetNode(name="amd-fast", model=_AMD, gpus=2),
]
_FAULTY = {(node.name, gpu) for node in _FLEET for gpu in node.faults}
# Each kind of test has a recipe of its own, by which the history tells them apart.
_FOR_INCIDENTS, _FOR_NEW_NODES, _FOR_SWEEPS = "quick", "mem", "pcie"
_COOLDOWN_S = 20
_PATIENCE_S = 300
_RESTING_POLLS = 8
# One to warm up in, and one for each window.
_LEAST_ROUNDS = 3
_JUDGED = ("pass", "warn", "fail", "timeout")
_OURS = "namespaces/gpuwb"
_PASSING_OBJECTS = (
    f"/api/v1/{_OURS}/pods",
    f"/apis/batch/v1/{_OURS}/jobs",
    f"/apis/coordination.k8s.io/v1/{_OURS}/leases",
    f"/apis/resource.k8s.io/v1/{_OURS}/resourceclaims",
)
_MAPS, _EVENTS = f"/api/v1/{_OURS}/configmaps", f"/api/v1/{_OURS}/events"

# How far the last window may lie above the early one, as a factor and a sum: the noise of a level that is flat.
_FLAT = {
    "resident MB": (1.05, 5),
    "open files": (1, 1),
    "threads": (1, 1),
    "child processes": (1, 0),
    "files in home": (1, 0),
    "files in reports": (1, 0),
    "largest report kB": (1.05, 0),
    "API calls a poll, at rest": (1.25, 1),
}
# These grow by design, with each test or each turn of a GPU's health, so it is their step that must be flat.
_STEPPED = (
    ("history kB", "test", "kept for good"),
    ("published kB", "test", "kept for good"),
    ("records and plans", "test", "kept 7 days, with --prune"),
    ("journal entries", "turn", "kept 7 days, with --prune"),
    ("Events", "test", "kept an hour, by Kubernetes"),
)
_MOST_STEP_GROWTH = (2, 2)
_MOST_CALL_GROWTH = 1.5
# Idle connections stay in a pool of 32, which fills as tests come to overlap. Besides: two watches, and /metrics.
_MOST_SOCKETS = 32 + 4


class Soak:
    def __init__(self, sandbox: Sandbox, folder: Path, watcher: psutil.Process, port: int) -> None:
        self._sandbox, self._folder, self._watcher, self._port = sandbox, folder, watcher, port
        # By node and GPU: the spells of sickness that lasted until their test, and those that did not wait for it.
        self.lasting: Counter[tuple[str, int]] = Counter()
        self.fleeting: Counter[tuple[str, int]] = Counter()
        self.newcomers: list[str] = []
        self._polls: set[float] = set()

    def play_round(self, number: int, rng: random.Random) -> None:
        once, twice = rng.sample(["nvidia-1", "amd-1"], 2)
        parts = (
            (self._visit, f"visitor-{number}", rng.choice([_NVIDIA, _AMD]), number % 2 == 0),
            (self._join, f"new-{number}", rng.choice([_NVIDIA, _AMD]), number % 2 == 1),
            (self._spells, once, rng.randrange(2), [rng.uniform(5, 15)]),
            # The second spell begins within the cool-down, and outlasts it.
            (self._spells, twice, rng.randrange(2), [rng.uniform(0, 3), 0]),
            (self._flap, rng.choice(["nvidia-fast", "amd-fast"]), [rng.uniform(1, 4) for _ in range(8)]),
        )
        with ThreadPoolExecutor(len(parts)) as pool:
            playing = [pool.submit(*part) for part in parts]
            self._wait("the round's end", lambda: all(part.done() for part in playing), 5 * _PATIENCE_S)
            for part in playing:
                part.result()

    def await_first_tests(self, node: str) -> None:
        self._wait(f"the sweep of {node}", lambda: self._tests(node, "new-") and self._tests(node, "sweep-"))

    def rest(self) -> Sample:
        """It never comes if a pod, Job, Lease or claim is left behind."""
        busy = ("gpuwb_tests_running", "gpuwb_nodes_waiting", "gpuwb_gpu_unhealthy")
        self._wait("rest", lambda: not any(count for name, count in self._metrics().items() if name.startswith(busy)))
        self._wait("the tests' objects to go", lambda: not self._count(*_PASSING_OBJECTS))
        self._await_polls(2)
        calls, polls, levels = self._calls(), len(self._polls), []
        for _ in range(_RESTING_POLLS):
            self._await_polls(1)
            levels.append(self._levels())
        polls = len(self._polls) - polls
        sample = {name: min(level[name] for level in levels) for name in levels[0]}
        sample |= {"calls": self._calls(), "polls": len(self._polls), "minutes": time.monotonic() / 60}
        sample["tests"] = sum(value for name, value in self._metrics().items() if name.startswith("gpuwb_tests_total"))
        sample["API calls a poll, at rest"] = (sample["calls"] - calls) / polls
        sample |= {"turns": 2 * (self.lasting.total() + self.fleeting.total()), "Events": self._count(_EVENTS)}
        sample["records and plans"] = self._count(_MAPS, selector=f"{keys.KIND} in (record, campaign)")
        sample["journal entries"] = self._count(_MAPS, selector=f"{keys.KIND}=entry")
        return sample

    def _visit(self, node: str, model: str, stays_for_its_test: bool) -> None:
        self._sandbox.add_node(FleetNode(name=node, model=model, gpus=2))
        self.await_first_tests(node)
        if stays_for_its_test:
            self._spells(node, 0, [0])
        else:
            self._flap(node, [0, 2, 2, 2])
            self._wait(f"{node} to be idle", lambda: not self._count(*_PASSING_OBJECTS, selector=f"{keys.NODE}={node}"))
        self._sandbox.remove_node(node)

    def _join(self, node: str, model: str, has_dra: bool) -> None:
        """It is not swept until its start-up taint has gone."""
        self.newcomers.append(node)
        self._sandbox.add_node(FleetNode(name=node, model=model, gpus=2, dra=has_dra, taints=[str(UNTESTED)]))
        self.await_first_tests(node)
        self._spells(node, 0, [0])
        self._sandbox.remove_node(node)

    def _spells(self, node: str, gpu: int, pauses: list[float]) -> None:
        for pause in pauses:
            time.sleep(pause)
            self.lasting[node, gpu] += 1
            self._sandbox.set_health(node, gpu, healthy=False)
            self._wait(f"the test of {node}", lambda: self._has_had_its_tests(node))
            # Long enough for a second test to begin, if one would.
            self._await_polls(3)
            self._sandbox.set_health(node, gpu, healthy=True)
            self._await_polls(3)

    def _flap(self, node: str, pauses: list[float]) -> None:
        for flip, pause in enumerate(pauses):
            time.sleep(pause)
            self._sandbox.set_health(node, 0, healthy=flip % 2 == 1)
        self.fleeting[node, 0] += len(pauses) // 2

    def _has_had_its_tests(self, node: str) -> bool:
        return self._tests(node, "auto-") >= self.lasting[node, 0] + self.lasting[node, 1]

    def _tests(self, node: str, campaigns: str) -> int:
        """Those that gave a verdict, in the campaigns whose names start so."""
        query = {"labelSelector": f"{keys.KIND}=record,{keys.NODE}={node},{keys.VERDICT} in ({','.join(_JUDGED)})"}
        records = self._sandbox.api.items(_MAPS, dict, query, metadata_only=True)
        return sum(record["metadata"]["labels"][keys.CAMPAIGN].startswith(campaigns) for record in records)

    def _wait(self, what: str, condition: Callable[[], object], patience_s: float = _PATIENCE_S) -> None:
        deadline = time.monotonic() + patience_s
        while self._metrics() and not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {patience_s} s for {what}")
            time.sleep(0.3)

    def _await_polls(self, count: int) -> None:
        wanted = len(self._polls) + count
        self._wait("a poll", lambda: len(self._polls) >= wanted)

    def _metrics(self) -> Sample:
        """Every look also counts the watcher's polls."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self._port}/metrics", timeout=_PATIENCE_S) as page:
            lines = [line.rpartition(" ") for line in page.read().decode().splitlines() if line.startswith("gpuwb_")]
        metrics = {name: float(value) for name, _, value in lines}
        self._polls.add(metrics["gpuwb_last_poll_timestamp_seconds"])
        return metrics

    def _count(self, *paths: str, selector: str | None = None) -> int:
        query = {"labelSelector": selector}
        return sum(len(self._sandbox.api.items(path, dict, query, metadata_only=True)) for path in paths)

    def _calls(self) -> float:
        """By the API server's own count: those of the watcher's FlowSchema, and the proxied ones that bypass it."""
        wanted = {
            "apiserver_flowcontrol_dispatched_requests_total{": 'flow_schema="soak"',
            "apiserver_request_total{": 'subresource="proxy"',
        }
        lines = self._sandbox.api.send("GET", "/metrics", accept="text/plain").data.decode().splitlines()
        page = "\n".join(
            line for line in lines for name, label in wanted.items() if line.startswith(name) and label in line
        )
        return sum(sample.value for family in text_string_to_metric_families(page) for sample in family.samples)

    def _levels(self) -> Sample:
        home, reports, published = (
            [path.stat().st_size for path in (self._folder / name).rglob("*") if path.is_file()]
            for name in ("home", "reports", "published/history")
        )
        descriptors = list(Path(f"/proc/{self._watcher.pid}/fd").iterdir())
        sockets = sum(descriptor.is_socket() for descriptor in descriptors)
        return {
            "resident MB": self._watcher.memory_info().rss / 1e6,
            "open files": len(descriptors) - sockets,
            "open sockets": sockets,
            "threads": self._watcher.num_threads(),
            "child processes": len(self._watcher.children(recursive=True)),
            "files in home": len(home),
            "files in reports": len(reports),
            "history kB": sum(home) / 1e3,
            "published kB": sum(published) / 1e3,
            "largest report kB": max(reports) / 1e3,
            "reports MB": sum(reports) / 1e6,
        }


def _account_for_watcher(sandbox: Sandbox, folder: Path, minutes: float) -> Path:
    """A kubeconfig with the rights of the watcher's Deployment, whose requests the API server counts apart."""
    api = sandbox.api
    install(api, "gpuwb", [exporter.namespace for exporter in EXPORTERS.values()])
    account = {"kind": "ServiceAccount", "serviceAccount": {"name": keys.WATCHER_ACCOUNT, "namespace": "gpuwb"}}
    anything = {name: ["*"] for name in ("verbs", "apiGroups", "resources", "namespaces")} | {"clusterScope": True}
    schema = {
        "priorityLevelConfiguration": {"name": "workload-low"},
        "matchingPrecedence": 500,
        "rules": [{"subjects": [account], "resourceRules": [anything]}],
    }
    api.create("/apis/flowcontrol.apiserver.k8s.io/v1/flowschemas", {"metadata": {"name": "soak"}, "spec": schema})
    lifetime = {"spec": {"expirationSeconds": int(60 * minutes) + 24 * 3600}}
    answer = api.send("POST", f"/api/v1/{_OURS}/serviceaccounts/{keys.WATCHER_ACCOUNT}/token", body=lifetime)
    admin = (api.credentials.authorization(False) or "").removeprefix("Bearer ")
    kubeconfig = folder / "watcher.kubeconfig"
    kubeconfig.write_text(sandbox.kubeconfig.read_text().replace(admin, answer.json()["status"]["token"]))
    return kubeconfig


@contextlib.contextmanager
def _watching(sandbox: Sandbox, folder: Path, minutes: float, receiver: Receivers) -> Iterator[Soak]:
    # As after months, so that the folder is at its limit from the start.
    (folder / "reports").mkdir()
    for number in range(MOST_REPORTS):
        (folder / "reports" / f"auto-000101-{number:010x}.html").touch()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = f"--interval 1 --cooldown {_COOLDOWN_S} --max-unhealthy 10 --prune --listen {port}"
    flags += f" --recipe {_FOR_INCIDENTS} --new-nodes {_FOR_NEW_NODES} --sweep {_FOR_SWEEPS} --notify {receiver.hook}"
    command = [sys.executable, "-m", "gpuwb", "watch", *flags.split(), "--report", str(folder / "reports")]
    env = os.environ | {"KUBECONFIG": str(_account_for_watcher(sandbox, folder, minutes))}
    env["GPUWB_PUBLISH"] = str(folder / "published")
    log = folder / "watch.log"
    with log.open("w") as stream, subprocess.Popen(command, env=env, stdout=stream, stderr=stream) as process:
        try:
            while "Watching" not in log.read_text():
                if process.poll() is not None:
                    raise RuntimeError("the watcher did not start")
                time.sleep(0.2)
            yield Soak(sandbox, folder, psutil.Process(process.pid), port)
        except BaseException:
            print(*log.read_text().splitlines()[-40:], sep="\n", file=sys.stderr)
            raise
        finally:
            process.terminate()


def growth(samples: list[Sample]) -> list[str]:
    """Prints the rounds after the first quarter against the last ones, and returns what has grown."""
    width = max(1, len(samples) // 4)
    # Each window begins with the sample before its first round.
    windows = [samples[width - 1 : 2 * width], samples[-width - 1 :]]
    spans = ["{:.1f}-{:.1f}".format(*(sample["minutes"] for sample in (part[0], part[-1]))) for part in windows]
    grown = []

    def compare(name: str, values: list[float], factor: float, slack: float, note: str = "") -> None:
        limit = values[0] * factor + slack
        grown.extend([f"{name} grew from {values[0]:.1f} to {values[1]:.1f}"] if values[1] > limit else [])
        grown.extend([f"{name} was not measured"] if not values[0] and name != "child processes" else [])
        print(f"{name:28}{values[0]:12.1f}{values[1]:12.1f}{limit:12.1f}  {note}".rstrip())

    def steps(name: str, per: str) -> list[float]:
        return [(part[-1][name] - part[0][name]) / (part[-1][per] - part[0][per]) for part in windows]

    print(f"{'minutes':28}{spans[0]:>12}{spans[1]:>12}{'limit':>12}")
    for name, (factor, slack) in _FLAT.items():
        compare(name, [statistics.median(sample[name] for sample in part[1:]) for part in windows], factor, slack)
    compare("open sockets", [part[-1]["open sockets"] for part in windows], 0, _MOST_SOCKETS, "a bounded pool")
    # A machine that has become less busy gets through more.
    pace = max(1, *(last / early for early, last in (steps("polls", "minutes"), steps("tests", "minutes"))))
    compare("API calls a minute", steps("calls", "minutes"), _MOST_CALL_GROWTH * pace, 0)
    for name, cause, retention in _STEPPED:
        compare(f"{name} a {cause}", steps(name, f"{cause}s"), *_MOST_STEP_GROWTH, retention)
    full_mb = (MOST_REPORTS + 1) * windows[0][-1]["largest report kB"] * _FLAT["largest report kB"][0] / 1e3
    compare(
        "reports MB", [part[-1]["reports MB"] for part in windows], 0, full_mb, f"the latest {MOST_REPORTS} are kept"
    )
    return grown


def miscounts(workbench: Workbench, soak: Soak) -> list[str]:
    """By the history: a lasting incident has one test, a fleeting one at most one, and none is within a cool-down."""
    history = workbench.history()
    judged = history[history["verdict"].isin(_JUDGED)]
    of_incidents = judged[judged["recipe"] == _FOR_INCIDENTS]
    times = {place: sorted(tests["time"]) for place, tests in of_incidents.groupby(["node", "gpu"])}
    wrong = []
    for place in sorted({*times, *soak.lasting}):
        ends, least = times.get(place, []), soak.lasting[place]
        if not least <= len(ends) <= least + soak.fleeting[place]:
            wrong.append(
                f"{place} had {len(ends)} tests, for {least} lasting and {soak.fleeting[place]} fleeting incidents"
            )
        if any((later - earlier).total_seconds() < _COOLDOWN_S for earlier, later in pairwise(ends)):
            wrong.append(f"{place} was tested within its cool-down")
    for (node, gpu, recipe), tests in judged.groupby(["node", "gpu", "recipe"]):
        if recipe != _FOR_INCIDENTS and len(tests) > 1:
            wrong.append(f"{node} GPU {gpu} had {recipe} {len(tests)} times")
    for row in judged.itertuples():
        if row.verdict != ("fail" if (row.node, row.gpu) in _FAULTY else "pass"):
            wrong.append(f"{row.node} GPU {row.gpu} is falsely {row.verdict}: {row.reason}")
    incidents = f"{soak.lasting.total()} lasting and {soak.fleeting.total()} fleeting incidents"
    verdicts = history["verdict"].value_counts().to_dict()
    print(f"{incidents}; {len(soak.newcomers)} nodes with the start-up taint; tests: {verdicts}")
    return wrong


def untold(receiver: Receivers) -> list[str]:
    """A fault that stays is told once, however many tests find it."""
    told = Counter(message[:3] for message in receiver.messages())
    print(f"{told.total()} notifications")
    return [] if told == Counter((*place, "opened") for place in _FAULTY) else [f"the webhook was sent {told}"]


def unpublished(workbench: Workbench, folder: Path) -> list[str]:
    """After pruning, an empty home has only the published history to go by."""
    known = len(workbench.history())
    os.environ |= {"GPUWB_HOME": str(folder / "empty"), "GPUWB_PUBLISH": str(folder / "published")}
    found = len(gpuwb.connect().history())
    print(f"an empty home reads {found} of {known} results")
    return [] if found == known else [f"{known - found} results were not published"]


def unpruned(workbench: Workbench, sandbox: Sandbox, soak: Soak) -> list[str]:
    """What outlasts pruning, by kind."""
    workbench.prune(days=0)
    stored = sandbox.api.items(_MAPS, dict, {"labelSelector": keys.KIND}, metadata_only=True)
    labels, names = [item["metadata"]["labels"] for item in stored], {node.name for node in _FLEET}
    # A failure's records stay until it is fixed, and these never are.
    left = Counter(one[keys.KIND] for one in labels if one.get(keys.VERDICT) != "fail")
    incidents = sum(count for (node, _), count in (soak.lasting + soak.fleeting).items() if node in names)
    # Each node's latest record, and both ends of each repeated incident for a week. Of the rest, one for each fault.
    limits = {"campaign": 0, "record": len(_FLEET), "entry": 2 * incidents}
    print(f"after pruning: {dict(left)}, and {len(labels) - left.total()} records of failures")
    over = (kind for kind, count in left.items() if count > limits.get(kind, len(_FAULTY)))
    return [f"{left[kind]} ConfigMaps of the kind {kind} outlast pruning" for kind in over]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=25)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, samples = random.Random(arguments.seed), list[Sample]()
    with tempfile.TemporaryDirectory() as name, Sandbox.start(_FLEET, folder=Path(name) / "sandbox") as sandbox:
        folder = Path(name)
        os.environ |= {"KUBECONFIG": str(sandbox.kubeconfig), "GPUWB_HOME": str(folder / "home")}
        workbench = gpuwb.connect()
        with Receivers() as receiver, _watching(sandbox, folder, arguments.minutes, receiver) as soak:
            for node in _FLEET:
                soak.await_first_tests(node.name)
            began = time.monotonic() / 60
            while len(samples) < _LEAST_ROUNDS or samples[-1]["minutes"] < arguments.minutes:
                soak.play_round(len(samples), rng)
                samples.append(sample := soak.rest())
                sample["minutes"] -= began
                progress = "{minutes:.1f} min: {polls} polls, {tests:.0f} tests, {resident MB:.0f} MB".format_map(
                    sample
                )
                print(progress, file=sys.stderr, flush=True)
        log = (folder / "watch.log").read_text().splitlines()
        faults = [line for line in log if any(word in line for word in ("Traceback", "unexpected", "lost track"))]
        faults += [*growth(samples), *miscounts(workbench, soak), *untold(receiver)]
        faults += [*unpruned(workbench, sandbox, soak), *unpublished(workbench, folder)]
    print(*faults or ["flat, and each incident was tested once"], sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
