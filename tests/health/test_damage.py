"""Saved files that are damaged, cut off or too large: the readers refuse them, or at least call no sick GPU healthy."""

import contextlib
import gzip
import itertools
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
import urllib3
from hypothesis import example, given
from hypothesis import strategies as st

from gpuwb.cluster.nodes.exporters import read_bounded
from gpuwb.errors import GpuwbError, UsageError
from gpuwb.health.readers.exposition import Series
from gpuwb.health.rules.findings import HEALTH_COLUMNS, State, health_rows
from gpuwb.health.saved import read_saved
from gpuwb.health.sources.prometheus import Prometheus
from gpuwb.health.sources.scraping import query_fleet
from gpuwb.workbench.options.frames import frame
from tests.health.texts import dcgm, diag, family, smi, xid_line

PASSED = {"entity_id": 0, "status": "Pass"}
FAILED = {"entity_id": 0, "status": "Fail", "warnings": [{"warning": "why", "error_category": 10}]}
# Each is about one GPU, and has evidence of its health before that of its fault.
SICK = {
    "dcgm-exporter": family("ECC_DBE_VOL_TOTAL", 0) + family("XID_ERRORS", 79),
    "amd": 'amd_gpu_health{gpu_id="0"} 1\namd_gpu_ecc_uncorrect_total{gpu_id="0"} 12\n',
    "amd twice": 'gpu_health{gpu_id="0",round="1"} 0\ngpu_health{gpu_id="0",round="2"} 1\n',
    "smi counter": smi("<ecc_errors><volatile><dram_uncorrectable>12</dram_uncorrectable></volatile></ecc_errors>"),
    "smi flag": smi("<remapped_rows><remapped_row_failure>Yes</remapped_row_failure></remapped_rows>"),
    "smi twice": smi() + smi("<gpu_recovery_action>Reset</gpu_recovery_action>"),
    "diag": diag(PASSED, FAILED),
    "diag twice": f"{diag(PASSED)}\n{diag(FAILED)}\n",
    "log": xid_line(13) + xid_line(154, "changed from 0x0 to 0x2", prefix="2025-03-03T01:02:03+00:00 n1 kernel: "),
}
PIECES = [
    *"\n\0\t \"'{}[]<>&#,:=-9",
    "\x1b[1m",
    "\u0663",
    "\u00b2",
    "9" * 5000,
    "1e999",
    "null",
    "NaN",
    "&#0;",
    "<gpu>",
]


@pytest.fixture(scope="module")
def states(tmp_path_factory):
    path = tmp_path_factory.mktemp("damaged") / "saved"

    def read(text, tabulate=False):
        """None if it is refused."""
        # Some file systems flush a file that is written over.
        path.unlink(missing_ok=True)
        path.write_bytes(text.encode())
        try:
            gpus = read_saved([path])
        except UsageError as error:
            if str(path) not in str(error):
                raise
            return None
        if tabulate:
            frame(health_rows(gpus), HEALTH_COLUMNS)
        return {gpu.state for gpu in gpus}

    return read


@pytest.mark.parametrize("kind", SICK)
def test_no_cut_within_a_line_hides_the_fault(states, kind):
    text = SICK[kind]
    assert states(text) <= {State.UNHEALTHY, State.WARNING}
    # What ends with a whole series or a whole document is a whole file.
    whole = {len(text[:end].rstrip()) for end in range(len(text)) if text[end] == "\n"}
    cuts = (text[:end] for end in range(len(text)))
    assert [cut for cut in cuts if len(cut.rstrip()) not in whole and states(cut) == {State.HEALTHY}] == []


@pytest.mark.parametrize("kind", SICK)
def test_no_line_broken_in_two_hides_the_fault(states, kind):
    text = SICK[kind]
    broken = (f"{text[:at]}\n{text[at:]}" for at in range(len(text)))
    assert [damaged for damaged in broken if states(damaged) == {State.HEALTHY}] == []


@pytest.mark.parametrize("kind", SICK)
def test_no_two_lines_run_together_hide_the_fault(states, kind):
    text = SICK[kind]
    joined = (f"{text[:at]}{gap}{text[at + 1 :]}" for at in range(len(text)) if text[at] == "\n" for gap in ("", " "))
    assert [damaged for damaged in joined if states(damaged) == {State.HEALTHY}] == []


@st.composite
def mutants(draw):
    text = "".join(draw(st.lists(st.sampled_from(list(SICK.values())), min_size=1, max_size=2)))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        piece = draw(
            st.sampled_from(PIECES)
            | st.text(max_size=3)
            | st.integers(0, len(text)).map(lambda at, text=text: text[at : at + 40])
        )
        text = text[:start] + piece + text[start + draw(st.sampled_from((0, 0, 1, 2, 8, 60))) :]
    return text


@given(mutants())
@example(diag({"entity_id": 10**30, "status": "Fail"}))
@example(diag(PASSED).replace("0", "9" * 5000))
def test_any_damage_gives_rows_or_a_refusal_that_names_the_file(states, text):
    assert (states(text, tabulate=True) or set()) <= set(State)


def test_a_series_that_lost_its_labels_is_refused(states):
    assert states(family("ECC_DBE_VOL_TOTAL", 0) + "DCGM_FI_DEV_XID_ERRORS 79\n") is None
    assert states(family("ECC_DBE_VOL_TOTAL", 0) + "go_goroutines 79\n") == {State.HEALTHY}


@pytest.mark.parametrize("kind", SICK)
@pytest.mark.parametrize("spell", [str, str.lower, str.upper])
def test_a_report_reads_the_same_below_a_long_log(states, kind, spell):
    line = "[ 1.000000] eth0: the link is up\n"
    assert states(line * 70_000 + spell(SICK[kind])) == states(line + spell(SICK[kind]))


def test_a_report_of_some_gpus_says_that_it_lacks_the_others(states, caplog):
    assert states(smi().replace("<attached_gpus>1", "<attached_gpus>8")) == {State.HEALTHY}
    assert "only 1 of 8 attached GPUs" in caplog.text


def test_a_page_cut_between_two_gpus_vouches_for_neither(states):
    whole = family("ECC_DBE_VOL_TOTAL", 0, 0) + family("ROW_REMAP_FAILURE", 0, 1)
    assert states(whole) == {State.HEALTHY, State.UNHEALTHY}
    assert states(whole.removesuffix(dcgm("ROW_REMAP_FAILURE", 1, gpu=1))) == {State.UNKNOWN}


@pytest.mark.parametrize("encodings", [("utf-8", "utf-16"), ("utf-8", "utf-16-le"), ("utf-16", "utf-8")])
def test_a_fault_appended_in_another_encoding_is_not_passed_over(tmp_path, encodings):
    path = tmp_path / "saved"
    path.write_bytes(smi().encode(encodings[0]) + (xid_line(79) * 2).encode(encodings[1]))
    with pytest.raises(UsageError, match="mixes UTF-8 and UTF-16"):
        read_saved([path])


def test_a_log_that_was_rotated_under_its_writer_is_read(states):
    assert states("\0" * 5000 + xid_line(79)) == {State.UNHEALTHY}


SERIES = [{"metric": {"__name__": "gpu_health", "node": "n1", "gpu_id": gpu}, "value": [1.5, gpu]} for gpu in "01"]
ANSWERS = {
    "whole": {"data": {"result": SERIES}},
    "partial": {"data": {"result": SERIES}, "warnings": ["a store is away"]},
    "failed": {"data": {"result": SERIES}, "error": "query timed out"},
    "short": {},
}


class Unruly(BaseHTTPRequestHandler):
    """The path's first part chooses the answer. Any other gets one that never ends."""

    def do_GET(self):
        kind = self.path.split("/")[1]
        self.send_response(200)
        if kind == "short":
            self.send_header("Content-Length", "1000")
        self.end_headers()
        endless = itertools.repeat(b"#" * (1 if kind == "trickle" else 1 << 20))
        with contextlib.suppress(OSError):
            for chunk in [json.dumps(ANSWERS[kind]).encode()] if kind in ANSWERS else endless:
                self.wfile.write(chunk)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def unruly():
    with ThreadingHTTPServer(("127.0.0.1", 0), Unruly) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("path", "patience_s", "cause"), [("/trickle", 0, "did not end"), ("/short", 60, "cut off")])
def test_a_page_that_trickles_or_breaks_off_is_given_up(unruly, path, patience_s, cause):
    with pytest.raises(GpuwbError, match=cause):
        read_bounded(urllib3.request("GET", unruly + path, preload_content=False), "its page", 1 << 20, patience_s)


def test_only_a_whole_answer_of_prometheus_vouches(unruly):
    whole, partial, failed = (
        query_fleet(Prometheus(f"{unruly}/{kind}"), ["n1"], {})["n1"] for kind in ("whole", "partial", "failed")
    )
    assert [card.state for card in whole] == ["unhealthy", "healthy"]
    assert [card.state for card in partial] == ["unhealthy", "unknown"]
    assert "query timed out" in failed.text


def test_one_nodes_odd_series_leave_the_others_read():
    def series(node, **labels):
        return Series("gpu_health", {"node": node, "gpu_id": "0"} | labels, 0)

    # No parser gives a label that is not text: it stands for whatever the rules did not foresee.
    prometheus = SimpleNamespace(read=lambda: ([series("odd", gpu_id=0), series("n1")], []))
    scrapes = query_fleet(prometheus, ["odd", "n1"], {})
    assert "cannot parse its series" in scrapes["odd"].text
    assert [card.state for card in scrapes["n1"]] == ["unhealthy"]


UNDER_A_CAP = """
import resource, sys, urllib3
resource.setrlimit(resource.RLIMIT_AS, (600 << 20, 600 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from gpuwb.cluster.client.api import Api
from gpuwb.cluster.client.credentials import Credentials
from gpuwb.cluster.nodes.exporters import Exporter, read_page
from gpuwb.health.sources.prometheus import Prometheus
from gpuwb.health.saved import read_saved
from gpuwb.errors import GpuwbError

server, *paths = sys.argv[1:]
api = Api(Credentials("endless", server, urllib3.PoolManager(), lambda _: None))
attempts = [lambda path=path: read_saved([path]) for path in paths]
for attempt in [*attempts, lambda: read_page(api, Exporter("a", "b", 1)), Prometheus(server).read]:
    try:
        print("read", attempt())
    except GpuwbError as error:
        print(error)
"""


def test_each_limit_is_a_refusal_within_a_cap_on_memory_and_time(unruly, tmp_path):
    laughs = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
    files = {
        "a series": dcgm("XID_ERRORS", 0, pod="p" * 70_000),
        "one report": smi("<a/>" * (3 << 20)),
        "levels deep": smi("<a>" * 100_000),
        "undefined entity": f'<!DOCTYPE x [<!ENTITY e0 "ha">{laughs}]><nvidia_smi_log>&e10;</nvidia_smi_log>',
        "nests": '{"DCGM Diagnostic": ' + "[" * 100_000,
        "different faults": "".join(xid_line(code, "") for code in range(100_001)),
        "limit of 64 MiB": dcgm("XID_ERRORS", 0) + ("#" * 1023 + "\n") * (65 << 10),
    }
    paths = [tmp_path / str(number) for number in range(len(files))]
    for path, text in zip(paths, files.values(), strict=True):
        path.write_text(text)
    (tmp_path / "one-line").write_text("x" * (20 << 20))
    with (tmp_path / "huge").open("w") as file:
        file.truncate(2 << 30)
    (tmp_path / "bomb").write_bytes(gzip.compress(xid_line(13).encode() * 200_000) * 100)
    (tmp_path / "nodes").write_bytes(gzip.compress(b"kind: Node\n" * 1_000_000) * 30)
    command = [sys.executable, "-c", UNDER_A_CAP, unruly, *paths, "one-line", "huge", "bomb", "nodes"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    causes = [
        *files,
        "longer than",
        "larger than",
        "limit of 1 GiB",
        "limit of 256 MiB",
        "its page is larger than",
        "limit of 256 MiB",
    ]
    assert [(cause, line) for cause, line in zip(causes, printed, strict=True) if cause not in line] == []
