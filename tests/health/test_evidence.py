"""What operators really have: each tool's output, from a faulty machine and from a sound one."""

import gzip
import json
import random
import re
import subprocess
import sys

import pytest

import gpuwb
from gpuwb.workbench.options.frames import rows_of
from tests.commands import command, program
from tests.health.kinds import BOOT, ECC, KINDS, NODE_KINDS, REMAP_FAILED, REMAP_PENDING, XID_119, amdgpu, sentinel
from tests.health.test_damage import PIECES
from tests.health.texts import dcgm, diag, quiet_page, smi, xid_line
from tests.health.tool_output import (
    amd_smi,
    diag_table,
    fabric,
    framed,
    gpu_exporter,
    health_table,
    kernel,
    node_yaml,
    smi_csv,
    smi_query,
    smi_table,
    volatile,
)


@pytest.fixture
def read(tmp_path):
    def read_text(text):
        path = tmp_path / "saved"
        path.unlink(missing_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return rows_of(gpuwb.read_health(path))

    return read_text


def faulty(rows):
    return [row for row in rows if row["state"] in ("unhealthy", "warning")]


def as_text(kind):
    return gzip.decompress(kind.faulty).decode() if isinstance(kind.faulty, bytes) else kind.faulty


def test_the_public_reports_hold_and_each_has_its_own_kind_here(samples, monkeypatch):
    cases = samples.parent / "cases"
    assert {case["name"] for case in json.loads((cases / "cases.json").read_text())} == {*KINDS, *NODE_KINDS}
    monkeypatch.setenv("PATH", str(program("gpuwb").parent))
    done = subprocess.run([sys.executable, cases / "check"], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, "41 of 41 hold\n")


@pytest.mark.parametrize("name", KINDS)
def test_a_fault_is_found_and_its_sound_twin_raises_no_alarm(read, name):
    kind = KINDS[name]
    (row,) = faulty(read(kind.faulty))
    place = next((row[key] for key in ("gpu", "pci", "uuid", "node") if row[key] is not None), None)
    assert (place, row["state"]) == kind.expected[:2]
    assert kind.expected[2] in " ".join([*row["findings"], row["next_step"]])
    assert faulty(read(kind.sound)) == []


@pytest.mark.parametrize(("text", "gpus", "capacity"), [case for cases in NODE_KINDS.values() for case in cases])
def test_saved_nodes_count_cards(tmp_path, text, gpus, capacity):
    (tmp_path / "nodes").write_text(text)
    assert gpuwb.read_nodes(tmp_path / "nodes")[["gpus", "capacity"]].to_numpy().tolist() == [[gpus, capacity]]


@pytest.mark.parametrize(
    "name",
    [
        "smi-table",
        "nvlink-status",
        "dcgmi-nvlink",
        "health-table",
        "device-plugin-log",
        "describe-node-health",
        "ibstat-port-down",
        "nccl-wrong-values",
        "amdgpu-ras",
        "node-nvsentinel",
    ],
)
def test_a_file_that_could_not_show_most_faults_makes_no_gpu_healthy(read, name):
    assert {row["state"] for row in read(KINDS[name].sound)} <= {"unknown"}


def diag_json(number, text, status="Fail"):
    return diag({"entity_id": 0, "status": status, "warnings": [{"error_id": number, "warning": text}]})


def health_watch(code):
    return dcgm("DCGM_EXP_GPU_HEALTH_STATUS", 20, health_watch="MEM", health_error_code=f"DCGM_FR_{code}")


def from_dcgm(number, code, message):
    """One error, by every way that DCGM's errors travel."""
    return [
        *(diag_json(number, ""), diag_json(None, message), diag_json(number, message, "Pass"), health_watch(code)),
        *(diag_table("Fail", message), health_table("Failure", message), health_table("Warning", message)),
        sentinel("GpuMemWatch", f"ErrorCode:DCGM_FR_{code} GPU:1"),
        node_yaml("AcceleratedHardwareReady", "False", f"DCGMHealthCode{number}"),
    ]


def from_smi(xml, section, column, value, number=1):
    inside = value
    for tag in reversed(xml.split("/")):
        inside = f"<{tag}>{inside}</{tag}>"
    return [smi(inside), smi_query(section), smi_csv(column, value), gpu_exporter(column.replace(".", "_"), number)]


FACTS = {
    ("unhealthy", "reset it with `nvidia-smi"): [
        *from_smi("ecc_errors/volatile/dram_uncorrectable", volatile(1), ECC, 1),
        *from_dcgm(4, "VOLATILE_DBE_DETECTED", "Detected 1 volatile double-bit ECC error(s) in GPU 1."),
        *(dcgm("ECC_DBE_VOL_TOTAL", 1), smi_table(1), xid_line(48)),
        node_yaml("AcceleratedHardwareReady", "False", "NvidiaDoubleBitError"),
    ],
    ("unhealthy", "Move work off"): [
        *from_smi("gpu_recovery_action", {"GPU Recovery Action": "Reset"}, "gpu_recovery_action", "Reset"),
        *(dcgm("GET_GPU_RECOVERY_ACTION", 1), xid_line(154, "changed from 0x0 (None) to 0x1 (GPU Reset Required)")),
        kernel("NVRM: Assertion failed: Reset required [NV_ERR_RESET_REQUIRED]"),
    ],
    ("warning", "Move work off"): [
        *from_smi("gpu_recovery_action", {"GPU Recovery Action": "Drain P2P"}, "gpu_recovery_action", "Drain P2P", 3),
        xid_line(154, "changed from 0x0 (None) to 0x3 (Drain P2P)"),
    ],
    ("unhealthy", "replace it"): [
        *from_smi(
            "remapped_rows/remapped_row_failure",
            {"Remapped Rows": {"Remapping Failure Occurred": "Yes"}},
            "remapped_rows.failure",
            "Yes",
        ),
        *from_dcgm(80, "ROW_REMAP_FAILURE", REMAP_FAILED),
        *(dcgm("ROW_REMAP_FAILURE", 1), xid_line(64)),
    ],
    ("warning", "completes the repair"): [
        *from_smi(
            "remapped_rows/remapped_row_pending", {"Remapped Rows": {"Pending": "Yes"}}, "remapped_rows.pending", "Yes"
        ),
        *from_dcgm(85, "PENDING_ROW_REMAP", REMAP_PENDING),
        *(dcgm("ROW_REMAP_PENDING", 1), xid_line(63)),
    ],
    ("warning", "Run the `mem` recipe"): [
        *from_smi(
            "ecc_errors/volatile/dram_correctable",
            volatile(0, 5 << 30),
            "ecc.errors.corrected.volatile.total",
            5 << 30,
            5 << 30,
        ),
        *(dcgm("ECC_SBE_VOL_TOTAL", 5 << 30), amd_smi("text", 0, corrected=5 << 30), xid_line(92)),
        *(
            f'gpu_ecc_correct_total{{gpu_id="0"}} {5 << 30}\n',
            amdgpu(f"{5 << 30} correctable hardware errors detected"),
        ),
    ],
    ("warning", "cooling"): [
        *from_smi(
            "clocks_event_reasons/clocks_event_reason_hw_thermal_slowdown",
            {"Clocks Throttle Reasons": {"HW Slowdown": {"HW Thermal Slowdown": "Active"}}},
            "clocks_event_reasons.hw_thermal_slowdown",
            "Active",
        ),
        *from_dcgm(10, "CLOCKS_EVENT_THERMAL", "Detected clocks event due to thermal violation in GPU 1."),
        node_yaml("GPUClockThrottling"),
    ],
    ("warning", "nvidia-fabricmanager"): [
        *from_smi("fabric/state", fabric("In Progress", "N/A"), "fabric.state", "In Progress", 2),
        dcgm("FABRIC_MANAGER_STATUS", 2),
    ],
    ("unhealthy", "reboot it"): [
        *(
            xid_line(79),
            dcgm("XID_ERRORS", 79),
            diag_json(101, "Detected XID 79 for GPU 0"),
            smi_csv(ECC, "[GPU is lost]"),
        ),
        *(sentinel("SysLogsXIDError", "ErrorCode:79"), node_yaml("XIDErrors", message="XID 79 was found")),
        "XidCriticalError: Xid=79 on Device=unknown; marking device as unhealthy.\n",
        "Unable to determine the device handle for GPU0000:2B:00.0: GPU is lost.\n",
    ],
    ("unhealthy", "amd-smi reset"): [
        *(amd_smi(form, 1) for form in ("text", "json", "csv")),
        *(amdgpu("1 uncorrectable hardware errors detected in umc block"), 'gpu_ecc_uncorrect_total{gpu_id="0"} 1\n'),
    ],
}


@pytest.mark.parametrize(("state", "words"), FACTS)
def test_one_fact_gives_one_state_and_next_step_from_every_source(read, state, words):
    answers = [[(row["state"], row["next_step"]) for row in faulty(read(text))] for text in FACTS[state, words]]
    assert answers == [[(state, answers[0][0][1])]] * len(answers)
    assert words in answers[0][0][1]


def test_a_pass_that_could_not_run_proves_nothing(read):
    rows = read(diag_table("Pass", "Couldn't allocate at least 75.0% of GPU memory on GPU 1"))
    assert [row["state"] for row in rows] == ["healthy", "unknown"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([("GPU Memory", "Pass - All")], [(None, "unknown")]),
        ([("GPU Memory", "Fail - All")], [(None, "unhealthy")]),
        (
            [("PCIe", "Pass - All"), ("GPU Memory", "Fail - All"), ("Warning", "GPU 3 Found 1 faulty")],
            [(3, "unhealthy")],
        ),
        (
            [("PCIe", "Pass - GPUs: 0,"), ("", "1"), ("", "Warn - GPU: 2")],
            [(0, "healthy"), (1, "healthy"), (2, "warning")],
        ),
    ],
)
def test_dcgm_3s_table_says_all_without_naming_them(read, rows, expected):
    found = read(framed(f"{'Diagnostic':<26}| Result", [("Hardware", None), *rows]))
    assert [(row["gpu"], row["state"]) for row in found] == expected


@pytest.mark.parametrize(
    ("lines", "state"),
    [
        ([("Oct 19 14:05:11", XID_119), ("Oct 19 14:31:40", BOOT)], "unknown"),
        ([("Oct 19 14:31:40", BOOT), ("Oct 19 14:05:11", XID_119)], "unknown"),
        ([("Oct 19 15:00:00", XID_119), ("Oct 19 14:31:40", BOOT)], "unhealthy"),
        ([("Dec 30 23:00:00", XID_119), ("Jan  2 01:00:00", BOOT)], "unknown"),
        ([("Dec 30 23:00:00", BOOT), ("Jan  2 01:00:00", XID_119)], "unhealthy"),
        ([("Jun  1 00:00:00", BOOT), ("Feb  1 00:00:00", XID_119)], "unhealthy"),
        ([("Oct 19 15:00:00", XID_119), ("Oct 19 14:31:40", BOOT), ("Oct 19 14:00:00", XID_119)], "unhealthy"),
        ([("2030-01-01T10:00:00+00:00", XID_119), ("2030-01-01T10:30:00+01:00", BOOT)], "unhealthy"),
        ([("Oct 19 14:05:11", XID_119.replace("119", "64")), ("Oct 19 14:31:40", BOOT)], "unhealthy"),
        ([("Oct 19 14:05:11", XID_119), ("Oct 19 14:31:40", f"app: needs {BOOT}")], "unhealthy"),
    ],
)
def test_boots_are_ordered_by_their_times(read, lines, state):
    assert [row["state"] for row in read("".join(kernel(message, time=time) for time, message in lines))] == [state]


def test_only_its_own_machines_boot_at_a_known_time_cures_a_fault(read):
    early, late = kernel(XID_119, time="Oct 19 14:05:11"), "Oct 19 14:31:40 n1 systemd[1]: Started.\n"
    texts = {
        early + "-- Boot 3e23 --\n" + late: "unknown",
        late + "-- Boot 3e23 --\n" + early: "unknown",
        f"[Tue Nov 10 06:27:44 2026] {XID_119}\n[Tue Nov 10 07:00:00 2026] {BOOT}\n": "unknown",
        early + kernel(BOOT, time="Oct 19 14:31:40", host="n2"): "unhealthy",
        f"[ 900.000000] {XID_119}\n[    0.000000] {BOOT}\n": "unhealthy",
    }
    assert {text: read(text)[0]["state"] for text in texts} == texts


HABITS = {
    "powershell": lambda text: f"PS C:\\> ssh n1 tool\n{text}\nPS C:\\> ".replace("\n", "\r\n").encode("utf-16"),
    "prompts": lambda text: f"\ufeffroot@n1:~# tool --flag\n{text}\nroot@n1:~# ",
    "indented": lambda text: "    " + text.replace("\n", "\n    "),
    "fenced": lambda text: f"```\n{text}\n```\n",
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "no last newline": str.rstrip,
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("habit", HABITS)
def test_each_kind_reads_alike_however_it_was_saved(read, habit):
    texts = {name: as_text(kind) for name, kind in KINDS.items()}
    assert [name for name, text in texts.items() if read(HABITS[habit](text)) != read(text)] == []


def test_each_report_reads_alike_below_a_long_log(read):
    log = "[ 1.000000] eth0: link becomes ready\n" * 60_000
    texts = {name: as_text(kind) for name, kind in KINDS.items() if "apiVersion" not in as_text(kind)}
    assert [name for name, text in texts.items() if read(log + text) != read(text)] == []


@pytest.mark.parametrize("name", KINDS)
def test_seeded_damage_gives_rows_or_a_refusal_that_names_the_file(read, name):
    chance, whole, outcomes = random.Random(name), as_text(KINDS[name]), set()
    for _ in range(60):
        text = whole
        for _ in range(chance.randint(1, 4)):
            start, elsewhere = chance.randrange(len(text) + 1), chance.randrange(len(whole))
            piece = chance.choice([*PIECES, "", "", "|", whole[elsewhere : elsewhere + 60]])
            text = text[:start] + piece + text[start + chance.choice((0, 0, 1, 8, 60, 10_000)) :]
        try:
            outcomes |= {row["state"] for row in read(text)}
        except gpuwb.UsageError as error:
            outcomes.add("refused" if "saved" in str(error) else str(error))
    assert outcomes <= {"unhealthy", "warning", "unknown", "healthy", "refused"}


@pytest.mark.parametrize("name", ["smi-query-text", "diag-table", "smi-table", "smi-csv", "amd-smi-ecc", "bug-report"])
def test_no_cut_makes_the_faulty_gpu_healthy(read, name):
    text, passed = as_text(KINDS[name]), []
    for end in range(0, len(text), 3):
        try:
            rows = read(text[:end])
        except gpuwb.UsageError:
            continue
        passed += [
            text[:end]
            for row in rows
            if row["state"] == "healthy" and (row["gpu"] == 1 or re.search("2b:", row["pci"] or ""))
        ]
    assert passed == []


def test_a_folder_is_read_whole_and_other_files_in_it_are_named(tmp_path, caplog):
    files = {
        "metrics.txt": quiet_page().encode(),
        "log/kern.log": kernel(BOOT, xid_line(48, prefix="").strip(), time="Oct 19 14:31:40").encode(),
        "log/kern.log.2.gz": gzip.compress(kernel(XID_119, time="Oct 19 14:05:11").encode()),
        "notes.txt": b"Dear support,",
        "photo.png": random.Random(1).randbytes(5000),
    }
    (tmp_path / "case/log").mkdir(parents=True)
    for name, content in files.items():
        (tmp_path / "case" / name).write_bytes(content)
    assert list(gpuwb.read_health("case")["state"]) == ["unhealthy", "healthy"]
    assert ("notes.txt" in caplog.text, "photo.png" in caplog.text) == (True, True)
    (tmp_path / "case/cut.gz").write_bytes(files["log/kern.log.2.gz"][:-20])
    with pytest.raises(gpuwb.UsageError, match=r"cut\.gz is packed with gzip, and is cut off"):
        gpuwb.read_health("case")
    (tmp_path / "empty").mkdir()
    with pytest.raises(gpuwb.UsageError, match="the folder empty has none"):
        gpuwb.read_health("empty")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_standard_input(pack):
    arguments = command("health", "--from", "-", "-o", "json")
    done = subprocess.run(arguments, input=pack(xid_line(79).encode()), capture_output=True, check=True)
    assert [row["xids"] for row in json.loads(done.stdout)] == [[79]]
    assert b"standard input is empty" in subprocess.run(arguments, input=b"", capture_output=True, check=False).stderr


def test_a_csv_reads_alike_after_a_spreadsheet(read):
    text = smi_csv(ECC, 0, 5)
    assert read(re.sub(r"\b([05])\b(?=,|$)", r"\1.0", text, flags=re.MULTILINE).replace("\n", ",\n")) == read(text)
