"""Each stated limit, tried in a child process under caps on memory and processor time."""

import contextlib
import json
import logging
import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from gpuwb.errors import UsageError
from gpuwb.files.reading import MAX_SAVED_BYTES, MAX_WRITTEN_BYTES, read_blocks
from tests.configs import config
from tests.files.file_kinds import KINDS, TABLE

MEMORY_CAP = 384 << 20
SECONDS_CAP = 30
LONG = 300_000

READERS = {name: kind.read for name, kind in KINDS.items()} | {"log": lambda path: sum(map(len, read_blocks(path)))}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20))
ACTION = "{kind: memory, seconds: 600000, name: a%d}"


def recipe(count, rest=""):
    return f"name: site\nactions: [{', '.join(ACTION % number for number in range(count))}]\n{rest}\n"


def sparse(size):
    with Path("input").open("wb") as file:
        file.write(b"#" * 100)
        file.truncate(size)
    return "input"


def endless(piece):
    reading, writing = os.pipe()

    def write():
        with contextlib.suppress(BrokenPipeError):
            while True:
                os.write(writing, piece * 10_000)

    threading.Thread(target=write, daemon=True).start()
    return f"/dev/fd/{reading}"


# The reader; its input, or a function that gives its path; and what the refusal must say, or None for no refusal.
TRIALS = {
    **{f"zeros as {kind}": (kind, lambda: "/dev/zero", "not a text file") for kind in READERS},
    "aliases of aliases": ("nodes", BOMB, "limit of 1,000,000 values"),
    "large config": ("config", lambda: sparse(MAX_WRITTEN_BYTES + 1), "limit of 16 MiB"),
    "large listing": ("nodes", lambda: sparse(MAX_SAVED_BYTES + 1), "limit of 1 GiB"),
    "large log": ("log", lambda: sparse(MAX_SAVED_BYTES + 1), "limit of 1 GiB"),
    "endless manifest": ("manifest", lambda: endless(b"a: b\n"), "limit of 16 MiB"),
    "endless line": ("log", lambda: endless(b"line "), "line longer than the limit of 16 MiB"),
    "aliased text": ("manifest", f"a: &a {'x' * LONG}\nb: [{'*a,' * 9999}]", "limit of 1,000,000 values"),
    "deep JSON": ("events", '{"a":' * LONG, "100 levels"),
    "JSON just too deep": ("manifest", '{"kind":' * 101 + "1" + "}" * 101, "100 levels"),
    "deep YAML": ("fleet", "- " * LONG, "100 levels"),
    "deep brackets": ("settings", "[" * LONG, "nest"),
    "deep by aliases": (
        "manifest",
        "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(999)),
        "100 l",
    ),
    "iterations": ("config", config(everywhere={"MANUAL": [{"Iterations": 100_001}]}), "<= 100000"),
    "timeout": ("config", config(everywhere={"MANUAL": [{"TimeoutSeconds": 10**9}]}), "<= 2592000"),
    "test cases": ("config", config(everywhere={"MANUAL": [{}] * 101}), "length <= 100"),
    "long number": (
        "config",
        config(everywhere={"MANUAL": [{"Iterations": 7}]}).replace("7", "7" * LONG),
        "Iterations",
    ),
    "large recipe": ("recipe", recipe(1, "#" * 70_000), "limit of 64 KiB"),
    "recipe large by aliases": ("recipe", recipe(1, f"aliases: [&a {'x' * 999}{', *a' * 99}]"), "limit of 64 KiB"),
    "actions": ("recipe", recipe(101), "length <= 100"),
    "long action": ("recipe", recipe(1).replace("600000", "700000"), "<= 604800"),
    "long recipe": ("recipe", recipe(3), "limit of 14 days"),
    "large fleet": ("fleet", json.dumps([{"name": "a", "model": "L4", "gpus": 1}] * 5001), "from 1 to 5000"),
    # Each of these would take minutes if its cost grew with the square of its size.
    "late duplicate": ("config", "{" + "".join(f'"{n}":1,' for n in range(99_999)) + '"99998":1}', "twice"),
    "many blocks": ("config", config(**{f"n{n}": {} for n in range(9_999)}, everywhere={}), None),
    "long prompt": ("config", "a@" + "b" * LONG, "was found where an object was expected"),
    "many commas": ("config", '{"a"' + ", " * LONG, "not valid JSON"),
    "open comments": ("config", '{"a" ' + "/* " * LONG, "not valid JSON"),
    "long header": ("events", "TYPE REASON OBJECT " * 30_000, "cut off"),
    "wide row": ("events", f"{TABLE}1m Warning TestError pod/p gpuwb, n  x{' ' * LONG}y\n", None),
    # Last, since it fills the memory.
    "endless listing": ("events", lambda: endless(b"a: b\n"), "too large for the memory"),
}


def outcome(kind, content):
    if isinstance(content, str):
        Path("input").write_text(content)
    try:
        READERS[kind](Path("input" if isinstance(content, str) else content()))
    except UsageError as error:
        return str(error)
    return None


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce a cap on memory")
def test_each_limit_is_a_quick_and_clear_refusal():
    # numpy's threads would each reserve memory.
    variables = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, __file__], env=variables, capture_output=True, text=True, check=False)
    outcomes = dict(map(json.loads, done.stdout.splitlines()))
    assert done.returncode == 0, f"it stopped at {list(TRIALS)[len(outcomes)]!r}: {done.stderr[-2000:]}"
    for name, (_, _, cause) in TRIALS.items():
        assert outcomes[name] is None if cause is None else cause in outcomes[name], name
        assert len(outcomes[name] or "") < 300, name


if __name__ == "__main__":
    logging.disable()
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY_CAP,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS_CAP,) * 2)
    for trial, (reader, given, _) in TRIALS.items():
        print(json.dumps([trial, outcome(reader, given)]), flush=True)
