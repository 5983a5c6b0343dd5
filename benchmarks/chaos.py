"""Kill the client, a runner, a worker or the API server at random moments, and check what the campaign leaves.

python -m benchmarks.chaos [ROUNDS] [FIRST_SEED]
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import gpuwb
from gpuwb.cluster.client.objects import ConfigMap
from gpuwb.cluster.results.delivery import records_in
from gpuwb.cluster.results.record_store import open_record
from gpuwb.model.gpus.simulated import Fault
from gpuwb.model.results.records import Origin, Record
from gpuwb.sandbox.control import Sandbox
from gpuwb.sandbox.fleet import FleetNode

VICTIMS = ("client", "runner", "worker", "api")

# Kubernetes' controllers wait longer after each restart of the API server, so a sandbox that lives long mostly idles.
_ROUNDS_IN_SANDBOX, _SANDBOXES_AT_ONCE = 20, 3
_OURS = "/namespaces/gpuwb"
_CLIENT = """
import sys, gpuwb
campaign = gpuwb.connect().test("mem", nodes=sys.argv[2:], campaign=sys.argv[1], max_nodes=1, iterations=3)
print("started", flush=True)
campaign.wait()
"""


@dataclass
class Round:
    kills: list[str] = field(default_factory=list)
    # For each node whose runner was killed, the records that it had finished by then.
    killed_runners: dict[str, list[Record]] = field(default_factory=dict)
    verdicts: list[str] = field(default_factory=list)
    violations: list[str] = field(default_factory=list)


def chaos_round(sandbox: Sandbox, rng: random.Random, name: str, victims: list[str]) -> Round:
    """A campaign over two nodes, one after the other. One GPU of the four has a stuck bit."""
    nodes, played = [f"{name}-a", f"{name}-b"], Round()
    faulty = (rng.choice(nodes), rng.randrange(2))
    for node in nodes:
        faults = {faulty[1]: Fault.STUCK_BIT} if node == faulty[0] else {}
        model = rng.choice(["NVIDIA L4", "AMD Instinct MI300X"])
        sandbox.add_node(FleetNode(name=node, model=model, gpus=2, faults=faults, exporter=False))
    with subprocess.Popen([sys.executable, "-c", _CLIENT, name, *nodes], stdout=subprocess.PIPE) as client:
        assert client.stdout is not None
        client.stdout.readline()
        for victim in victims:
            time.sleep(rng.uniform(0, 2.5 / len(victims)))
            if _kill(victim, sandbox, client, name, played, rng):
                played.kills.append(victim)
        if client.wait(timeout=240) not in (0, -signal.SIGKILL):
            played.violations.append("the client stopped unexpectedly")
    workbench = gpuwb.connect()
    table = workbench.attach(name).wait(timeout=240).table()
    played.verdicts = list(table["verdict"])
    for row in table.itertuples():
        wrong = ("pass", "warn") if (row.node, row.gpu) == faulty else ("fail", "timeout", "warn")
        if row.verdict in wrong:
            played.violations.append(f"{row.node} GPU {row.gpu} is falsely {row.verdict}: {row.reason}")
    if len(table) != 4 or len(workbench.history(campaign=name)) != 4:
        played.violations.append("not one row for each GPU")
    for node in nodes:
        played.violations += _lost_or_doubled(sandbox, node, played) + _left_behind(sandbox, node)
        sandbox.remove_node(node)
    return played


def _kill(
    victim: str, sandbox: Sandbox, client: subprocess.Popen[bytes], name: str, played: Round, rng: random.Random
) -> bool:
    if victim == "api":
        sandbox.restart_api_server(rng.uniform(0, 1))
        return True
    if victim == "client":
        was_alive = client.poll() is None
        client.kill()
        return was_alive
    # Between two nodes there is no runner, so wait a little for the next.
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        for pod in sandbox.api.items(f"/api/v1{_OURS}/pods", dict, {"labelSelector": f"gpuwb/campaign={name}"}):
            pod_name = pod["metadata"]["name"]
            with contextlib.suppress(psutil.NoSuchProcess, gpuwb.GpuwbError):
                if not (pid := sandbox.pod_pid("gpuwb", pod_name)):
                    continue
                runner = psutil.Process(pid)
                if victim == "runner":
                    runner.suspend()
                    finished = played.killed_runners.setdefault(pod["spec"]["nodeName"], [])
                    try:
                        finished += records_in(
                            sandbox.api.send("GET", f"/api/v1{_OURS}/pods/{pod_name}/log").data.decode()
                        )
                    finally:
                        runner.kill()
                    return True
                if workers := runner.children():
                    rng.choice(workers).kill()
                    return True
        time.sleep(0.05)
    return False


def _lost_or_doubled(sandbox: Sandbox, node: str, played: Round) -> list[str]:
    stored = sandbox.api.items(f"/api/v1{_OURS}/configmaps", ConfigMap, {"labelSelector": f"gpuwb/node={node}"})
    records = [open_record(item) for item in stored]
    events = sandbox.api.items(f"/api/v1{_OURS}/events", dict)
    if len(records) != 1 or sum(event["source"].get("host") == node for event in events) != 1:
        return [f"{node} has {len(records)} records, or not one Event"]
    had = played.killed_runners.get(node)
    must_be_whole = had is None or any(record.origin is Origin.RUNNER for record in had)
    # After a restart of the API server the scheduler may not know a new node yet, and then no runner starts.
    was_never_placed = all(row.reason.startswith("the scheduler cannot place") for row in records[0].gpus)
    if must_be_whole and not was_never_placed and records[0].origin is not Origin.RUNNER:
        return [f"{node} lost a finished result, and its record says: {records[0].gpus[0].reason}"]
    if any(record.verdict.is_failure for record in had or ()) and not records[0].verdict.is_failure:
        return [f"{node} lost a failure that had been found"]
    return []


def _left_behind(sandbox: Sandbox, node: str) -> list[str]:
    paths = (f"/api/v1{_OURS}/pods", f"/apis/batch/v1{_OURS}/jobs", f"/apis/coordination.k8s.io/v1{_OURS}/leases")
    # After a restart of the API server, Kubernetes' garbage collector backs off for a while.
    deadline = time.monotonic() + 120
    while True:
        left = [path for path in paths if sandbox.api.items(path, dict, {"labelSelector": f"gpuwb/node={node}"})]
        left += [
            key for key in sandbox.api.get(f"/api/v1/nodes/{node}", dict)["metadata"]["labels"] if "health_check" in key
        ]
        if not left or time.monotonic() > deadline:
            return [f"{node} still has {item}" for item in left]
        time.sleep(0.1)


def _play(seeds: range) -> list[Round]:
    rounds = []
    with tempfile.TemporaryDirectory() as folder, Sandbox.start([], folder=Path(folder) / "sandbox") as sandbox:
        os.environ |= {"KUBECONFIG": str(sandbox.kubeconfig), "GPUWB_HOME": folder}
        for seed in seeds:
            rng = random.Random(seed)
            victims = rng.choices(VICTIMS, weights=(3, 3, 3, 1), k=rng.choice((1, 2)))
            rounds.append(played := chaos_round(sandbox, rng, f"chaos-{seed}", victims))
            if played.violations:
                print(f"seed {seed}:", played.kills, played.verdicts, *played.violations, flush=True)
    return rounds


def main(count: int = 200, first_seed: int = 0) -> int:
    seeds = range(first_seed, first_seed + count)
    batches = [seeds[start : start + _ROUNDS_IN_SANDBOX] for start in range(0, count, _ROUNDS_IN_SANDBOX)]
    with ProcessPoolExecutor(_SANDBOXES_AT_ONCE) as pool:
        rounds = [played for batch in pool.map(_play, batches) for played in batch]
    kills = Counter(victim for played in rounds for victim in played.kills)
    verdicts = Counter(verdict for played in rounds for verdict in played.verdicts)
    violations = sum(len(played.violations) for played in rounds)
    print(f"{count} rounds; kills {dict(kills)}; verdicts {dict(verdicts)}; {violations} violations")
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
