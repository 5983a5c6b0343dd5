"""The kinds of campaign that chaos plays: each one's nodes and options, and the truth about its results."""

import contextlib
import random
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from msgspec.structs import replace

from benchmarks.chaos_checks import RULES, node_of
from benchmarks.chaos_victims import Killer
from gpuwb.cluster.client import keys
from gpuwb.model.gpus.simulated import Fault, NicFault
from gpuwb.model.nodes.taints import QUARANTINE
from gpuwb.model.recipes.consent import site_containers
from gpuwb.model.results.rows import Row
from gpuwb.sandbox.fleet import FleetNode
from gpuwb.workbench.facade import Workbench
from tests.notifications.receivers import Receivers

FAILURES = ("fail", "timeout")
_SLICES = "/apis/resource.k8s.io/v1/resourceslices"
_MODELS = ("NVIDIA L4", "AMD Instinct MI300X")


class Plain:
    """Two nodes, one after the other. One GPU of the four has a stuck bit."""

    # Its nodes, and the column that numbers a node's rows, with their count.
    letters, part, parts = "ab", "gpu", 2
    runs_a_node = 1
    # About how long it takes: the kills are spread over that.
    seconds = 2.5

    def __init__(self, name: str, rng: random.Random, stack: contextlib.ExitStack) -> None:
        self.rng, self.nodes = rng, [f"{name}-{letter}" for letter in self.letters]
        self.faulty = (rng.choice(self.nodes), rng.randrange(self.parts))
        # For the first client's `test`, and for the second one's `attach`.
        self.options: dict[str, Any] = {"recipe": "mem", "max_nodes": 1, "iterations": 3, "stop_on_failure": False}
        self.attach_options: dict[str, Any] = {}
        # What else is worth counting.
        self.counts: Counter[str] = Counter()

    def node(self, name: str) -> FleetNode:
        faults = {self.faulty[1]: Fault.STUCK_BIT} if name == self.faulty[0] else {}
        return FleetNode(name=name, model=self.rng.choice(_MODELS), gpus=2, faults=faults, exporter=False)

    def await_moment(self, victim: str, victims: int, killer: Killer) -> None:
        time.sleep(self.rng.uniform(0, self.seconds / victims))

    def truth(self, row: Row) -> str:
        return "fail" if (row["node"], row[self.part]) == self.faulty else "pass"

    def is_false(self, row: Row) -> bool:
        return row["verdict"] in (("pass", "warn") if self.truth(row) == "fail" else (*FAILURES, "warn"))

    def has_faulty_gpu(self, node: str) -> bool:
        return node == self.faulty[0]

    def has_each_row_once(self, rows: list[Row], history: list[Row]) -> bool:
        return len(rows) == len(history) == len(self.nodes) * self.parts

    def violations(self, rows: list[Row], workbench: Workbench, killer: Killer) -> Iterator[str]:
        """Those that only this kind can have."""
        yield from ()


class Dra(Plain):
    """The same, with GPUs that only a claim can reach."""

    def node(self, name: str) -> FleetNode:
        return replace(super().node(name), dra=True)


class Container(Plain):
    """A site's script after a memory test, on three nodes. Only their vote shows that one node's result is wrong."""

    letters, parts = "abc", 1
    seconds = 5.0

    def __init__(self, name: str, rng: random.Random, stack: contextlib.ExitStack) -> None:
        super().__init__(name, rng, stack)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._starts = folder / "starts"
        self._starts.touch()
        parser, wrong = rng.choice([("exit-code", "exit 7"), ("digest", "echo 0.31")])
        script = f"echo $NODE_NAME >> {self._starts}; sleep 0.5; echo 0.30; [ $NODE_NAME != {self.faulty[0]} ] || "
        site = {"kind": "container", "image": "sandbox/host", "command": ["sh", "-c", script + wrong]}
        actions = [{"kind": "memory", "seconds": 90}, site | {"seconds": 60, "parser": parser}]
        recipe = {"name": "site", "actions": actions}
        (folder / "site.yaml").write_text(yaml.safe_dump(recipe))
        # One node waits, so that the second client may have to start a container that it did not plan.
        self.options = {"recipe": str(folder / "site.yaml"), "max_nodes": 2}
        self.attach_options = {"accept": list(site_containers([recipe]))}

    def node(self, name: str) -> FleetNode:
        return FleetNode(name=name, model=_MODELS[0], gpus=1, exporter=False)

    def truth(self, row: Row) -> str:
        return "fail" if row["node"] == self.faulty[0] else "pass"

    def violations(self, rows: list[Row], workbench: Workbench, killer: Killer) -> Iterator[str]:
        starts = Counter(self._starts.read_text().split())
        for row in rows:
            if not (row["verdict"] in ("pass", "warn", "fail")) <= starts[str(row["node"])] <= 1:
                yield f"{row['node']} is {row['verdict']} after {starts[str(row['node'])]} starts of its container"


class Fabric(Plain):
    """Three nodes under one leaf, the fewest that can tell whose NIC is slow. One of the six is."""

    letters, part = "abc", "rail"
    # Its own GPU, and then its rails.
    runs_a_node = 2
    seconds = 7.0

    def __init__(self, name: str, rng: random.Random, stack: contextlib.ExitStack) -> None:
        super().__init__(name, rng, stack)
        # A killed rank's partner may wait this long, and not the usual two minutes.
        self.options = {"fabric": True, "timeout": 20}

    def node(self, name: str) -> FleetNode:
        faults = {self.faulty[1]: NicFault.SLOW} if name == self.faulty[0] else {}
        return FleetNode(name=name, model=_MODELS[0], gpus=1, nics=2, leaf="l1", nic_faults=faults, exporter=False)

    def is_false(self, row: Row) -> bool:
        # A round that a kill held up is rightly told, as a bad result that was not reproduced.
        is_told = self.truth(row) == "pass" and row["verdict"] == "warn" and "not reproduced" in str(row["reason"])
        return super().is_false(row) and not is_told

    def has_faulty_gpu(self, node: str) -> bool:
        return False

    def has_each_row_once(self, rows: list[Row], history: list[Row]) -> bool:
        # A node that never reached its rails has rows for none of them.
        rails = [[row["rail"] for row in rows if row["node"] == node] for node in self.nodes]
        numbered = ([rail for rail in some if rail is not None] for some in rails)
        is_whole = all(rails) and all(some in ([], [0, 1]) for some in numbered)
        return is_whole and {row["node"] for row in history} == set(self.nodes)


class Notify(Plain):
    """With quarantine, of a node or under DRA of one GPU, and a receiver. The failure is released at the end."""

    def __init__(self, name: str, rng: random.Random, stack: contextlib.ExitStack) -> None:
        super().__init__(name, rng, stack)
        self._receiver, self._has_dra = stack.enter_context(Receivers(answer_after_s=0.3)), rng.random() < 0.5
        self.attach_options = {"notify": self._receiver.hook}
        self.options |= {"quarantine": True, **self.attach_options}

    def node(self, name: str) -> FleetNode:
        return replace(super().node(name), dra=self._has_dra)

    def await_moment(self, victim: str, victims: int, killer: Killer) -> None:
        if self.rng.random() < 2 / 3 or victim not in ("client", "api"):
            return super().await_moment(victim, victims, killer)
        # Chance alone would seldom hit the moment between sending a message and noting that.
        deadline = time.monotonic() + 30
        while not self._receiver.taken and killer.client.poll() is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return None

    def violations(self, rows: list[Row], workbench: Workbench, killer: Killer) -> Iterator[str]:
        failed = [(str(row["node"]), row["gpu"]) for row in rows if row["verdict"] in FAILURES]
        api = killer.sandbox.api
        rules = [rule["spec"]["deviceSelector"] for rule in api.items(RULES, dict)]
        for name in self.nodes:
            node, gpus = node_of(killer.sandbox, name), [gpu for own, gpu in failed if own == name]
            query = {"fieldSelector": f"spec.nodeName={name}"}
            devices = [one["name"] for item in api.items(_SLICES, dict, query) for one in item["spec"]["devices"]]
            taints = [taint["key"] for taint in node["spec"].get("taints", ())]
            taints += [rule["device"] for rule in rules if rule["pool"] == name]
            wanted = [devices[int(gpu)] for gpu in gpus] if self._has_dra else [QUARANTINE.key] * bool(gpus)
            if taints != wanted or (keys.QUARANTINED in node["metadata"]["labels"]) != bool(gpus):
                yield f"{name} has the taints {taints} for the failures {gpus}, or the wrong label"
        opened = self._receiver.messages()
        if failed:
            workbench.release([name for name, _ in failed], notify=self._receiver.hook)
        told = self._receiver.messages()
        closed = [message for message in told if message not in opened]
        # A duplicate has the same id, and so is the same message. It may be sent as late as the release.
        duplicates = len(told) - len(closed) - len(set(opened))
        self.counts.update({"failures told": len(set(opened)), "duplicates": duplicates})
        if duplicates > ("client" in killer.kills):
            yield f"{duplicates} duplicates, and {killer.kills.count('client')} senders killed"
        for news, messages in (("opened", set(opened)), ("closed", closed)):
            if Counter(message[:3] for message in messages) != Counter((*place, news) for place in failed):
                yield f"the failures {failed} were told as {news} by {messages}"


KINDS = {"plain": Plain, "dra": Dra, "container": Container, "fabric": Fabric, "notify": Notify}
