"""How many planted slow GPUs `outliers` finds, and how many sound ones it names, beside two simpler rules.

    python -m benchmarks.outliers [--fleets 3]

Each fleet has 4,000 simulated GPUs whose speeds have a normal spread of 4%, and 200 of them are planted slow.
"""

import argparse
import os
import random
import tempfile
import time
from collections import Counter
from datetime import UTC, datetime

import gpuwb
from gpuwb.history.store import LOCAL, History
from gpuwb.model.gpus.simulated import simulated_gpu
from gpuwb.sandbox.demo.record_factory import RecordFactory

MODEL, RECIPE = "NVIDIA H100 80GB HBM3", "gst_single"
NODES, GPUS_IN_NODE, PLANTED, SIGMA = 500, 8, 200, 0.04


def fill(record_factory, shortfall, seed):
    """Returns the planted GPUs' UUIDs."""
    chance = random.Random(f"{shortfall} {seed}")
    nodes = {
        f"gpu-{n}": [simulated_gpu(f"gpu-{n}", index, MODEL) for index in range(GPUS_IN_NODE)] for n in range(NODES)
    }
    planted = set(chance.sample([card.gpu.uuid for cards in nodes.values() for card in cards], PLANTED))

    def paced(card):
        return card, chance.gauss(1, SIGMA) * (1 - shortfall if card.gpu.uuid in planted else 1)

    now = datetime.now(UTC)
    History(LOCAL).add(
        record_factory.record("sweep", node, RECIPE, now, [*map(paced, cards)]) for node, cards in nodes.items()
    )
    return planted


def named_by_each_rule(table):
    shortfall = table["shortfall_percent"]
    return {
        "gpuwb outliers": table["state"] == "slow",
        "5% below the median": shortfall > 5,
        "3 sigma below the mean": shortfall > shortfall.mean() + 3 * shortfall.std(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleets", type=int, default=3, help="for each shortfall")
    fleets = parser.parse_args().fleets
    record_factory, spans = RecordFactory([RECIPE], [(MODEL, None)]), []
    for shortfall in (0.25, 0.15, 0.10):
        found, blamed = Counter(), Counter()
        for seed in range(fleets):
            with tempfile.TemporaryDirectory() as os.environ["GPUWB_HOME"]:
                planted = fill(record_factory, shortfall, seed)
                wall, cpu = time.perf_counter(), time.process_time()
                table = gpuwb.local().outliers().table()
                spans.append((time.perf_counter() - wall, time.process_time() - cpu))
            is_planted = table["uuid"].isin(planted)
            for rule, named in named_by_each_rule(table).items():
                found[rule] += (named & is_planted).sum() / (fleets * PLANTED)
                blamed[rule] += (named & ~is_planted).sum() / (fleets * (len(table) - PLANTED))
        print(f"Planted {shortfall:.0%} slow" + (" (target: finds 99%, names under 0.5%)" if shortfall == 0.25 else ""))
        for rule in found:
            print(
                f"  {rule:<24} finds {found[rule]:6.1%} of them, and names {blamed[rule]:6.2%} of the sound", flush=True
            )
    wall, cpu = sorted(spans)[len(spans) // 2]
    print(f"One analysis, the median of {len(spans)}: {wall:.2f} s wall, {cpu:.2f} s CPU")


if __name__ == "__main__":
    main()
