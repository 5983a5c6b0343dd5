import json
import re

import pytest

import gpuwb
from gpuwb.workbench.options.frames import rows_of
from tests.health.texts import UUIDS, dcgm, diag, quiet_page, smi, xid_line
from tests.in_process import listed, refused


@pytest.fixture
def read(tmp_path):
    def read_texts(*texts):
        paths = [tmp_path / f"saved-{number}" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return rows_of(gpuwb.read_health(*paths))

    return read_texts


def states(found):
    return [row["state"] for row in found]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nvidia/metrics/l4-driver580.prom", [("healthy", [])]),
        ("nvidia/metrics/l40s-driver595.prom", [("healthy", [])]),
        ("nvidia/metrics/t4-driver590.prom", [("healthy", [])]),
        ("nvidia/metrics/a100-mig-2021.prom", [("healthy", [])]),
        ("nvidia/metrics/vgpu-a100-10c.prom", [("unknown", [])]),
        ("nvidia/metrics/legacy-sentinel.prom", [("unknown", [])]),
        ("nvidia/metrics/h100x8-pods-partial.prom", [("unknown", [])] * 8),
        ("nvidia/kernel/kmsg-raw-no-xid.log", []),
        ("nvidia/kernel/sxid.log", [("unhealthy", []), ("warning", [])]),
        ("nvidia/kernel/xid119-dmesg-ctime.log", [("unhealthy", [119])]),
        ("nvidia/kernel/xid13-dmesg-iso.log", [("warning", [13, 43])]),
        ("nvidia/kernel/xid149-154-nvlink5.log", [("unhealthy", [149, 154])] * 2 + [("unhealthy", [154])] * 2),
        ("nvidia/kernel/xid79-variants.log", [("unhealthy", [79]), ("warning", [14]), *[("unhealthy", [79])] * 2]),
        ("nvidia/kernel/xid94-64.log", [("unhealthy", [64, 94])]),
        *((f"nvidia/smi/{name}.xml", [("healthy", [])]) for name in ("a10g", "a100-sxm4-v12", "tesla-t4")),
        ("nvidia/smi/rtx-3060-v12.xml", [("healthy", [])]),
        ("nvidia/dcgmi/v3.1-nvvs-8gpu.json", [("healthy", [])] * 8),
        ("nvidia/dcgmi/v4-gb10-level1.json", [("warning", [])]),
        ("nvidia/dcgmi/v4-gb10-level2-partial-skip.json", [("warning", [])]),
        ("nvidia/dcgmi/v4-gb10-level2-plugins-allowed.json", [("warning", [])]),
        ("nvidia/dcgmi/v4-gb10-level2-plugins-gated.json", [("warning", [])]),
        ("amd/metrics-gpu-clock.txt", [("unknown", [])] * 3),
        ("amd/metrics-mini-old-labels.txt", [("unknown", [])]),
    ],
)
def test_published_samples(samples, name, expected):
    assert [(row["state"], row["xids"]) for row in rows_of(gpuwb.read_health(samples / name))] == expected


@pytest.mark.parametrize(
    ("code", "state", "words"),
    [
        (13, "warning", "application"),
        (31, "warning", "application"),
        (48, "unhealthy", "reset"),
        (63, "warning", "Reset"),
        (64, "unhealthy", "replace"),
        (79, "unhealthy", "reboot"),
        (94, "warning", "Restart the application"),
        (999, "warning", "catalog"),
    ],
)
def test_an_xid_means_the_same_in_a_log_and_on_a_page(read, code, state, words):
    for text in (xid_line(code), dcgm("XID_ERRORS", code, err_code=code, err_msg="a, b} c")):
        (row,) = read(text)
        assert (row["state"], row["xids"], row["pci"]) == (state, [code], "0000:1b:00.0")
        assert words in row["next_step"]


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "[ 12.345678] [ T1946] ",
        "[Mon Mar  3 01:02:03 2025] ",
        "kern  :err   : 2025-03-03T01:02:03,000001+01:00 ",
        "Mar 03 01:02:03 n1 kernel: ",
        "2025-03-03T01:02:03.5+00:00 n1 kernel: [ 12.3] ",
        "Mar 03 01:02:03\tn1\tkernel:\t",
        "\x1b[32m[ 12.3] \x1b[0m",
        "3,901,12345678,-;",
        '{"PRIORITY":"4","MESSAGE":"',
    ],
)
def test_any_prefix_of_a_kernel_line(read, prefix):
    assert [row["xids"] for row in read(xid_line(48, prefix=prefix) * 3)] == [[48]]


@pytest.mark.parametrize(
    ("code", "text", "state"),
    [
        (145, "RLW_SRC_TRACK  Fatal   XC0 i0 Link 02", "unhealthy"),
        (145, "RLW_SRC_TRACK  Nonfatal   XC0 i0 Link 02", "warning"),
        (13, "pid=7, name=Fatal, Graphics Exception", "warning"),
        (154, "GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)", "unhealthy"),
        (154, "GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", "warning"),
    ],
)
def test_severity_follows_the_drivers_own_words(read, code, text, state):
    assert states(read(xid_line(code, text))) == [state]


def test_a_later_nonfatal_line_does_not_hide_a_fatal_one(read):
    assert states(read(xid_line(145, "X Fatal XC0") + xid_line(145, "X Nonfatal XC0"))) == ["unhealthy"]


def test_a_tenants_process_name_cannot_soften_a_fatal_line(read):
    assert states(read(xid_line(145, "pid=1, name=a, Nonfatal, X Fatal XC0"))) == ["unhealthy"]


def test_a_diagnostic_that_ran_no_hardware_test_vouches_for_nothing(read):
    categories = [
        {"category": category, "tests": [{"name": "any", "results": [{"entity_id": 0, "status": status}]}]}
        for category, status in (("Deployment", "Pass"), ("Hardware", "Skip"))
    ]
    assert states(read(json.dumps({"DCGM Diagnostic": {"test_categories": categories}}))) == ["unknown"]


@pytest.mark.parametrize("joint", ["\n", "\\x0a", "#012"])
def test_falling_off_the_bus_needs_no_number(read, joint):
    lines = (
        "[9.1] NVRM: The NVIDIA GPU 0002:1b:00.0",
        "NVRM: (PCI ID: 10de:2330) installed in this system has",
        "NVRM: fallen off the bus and is not responding to commands.",
    )
    assert [(row["pci"], row["xids"]) for row in read(joint.join(lines))] == [("0002:1b:00.0", [79])]


def test_one_address_on_two_hosts_is_two_gpus(read):
    log = xid_line(48, prefix="Mar 03 01:02:03 n1 kernel: ") + xid_line(13, prefix="Mar 03 01:02:03 n2 kernel: ")
    assert [(row["node"], row["xids"]) for row in read(log)] == [("n1", [48]), ("n2", [13])]


@pytest.mark.parametrize("value", [2147483634, 9223372036854775794, 140737488355329, "NaN", "<<<NOT_SUPPORTED>>>"])
def test_a_sentinel_is_a_missing_reading(read, value):
    (row,) = read(dcgm("XID_ERRORS", value) + dcgm("ROW_REMAP_FAILURE", value) + dcgm("ECC_DBE_VOL_TOTAL", value))
    assert (row["state"], row["xids"]) == ("unknown", [])


@pytest.mark.parametrize(
    ("line", "state"),
    [
        (dcgm("XID_ERRORS", 0), "healthy"),
        (dcgm("GPU_TEMP", 30), "unknown"),
        (dcgm("ROW_REMAP_FAILURE", 1), "unhealthy"),
        (dcgm("ECC_DBE_VOL_TOTAL", 2), "unhealthy"),
        (dcgm("XID_ERRORS", 0) + dcgm("ECC_DBE_AGG_TOTAL", 2), "healthy"),
        (dcgm("RETIRED_PENDING", 1), "warning"),
        (dcgm("DCGM_EXP_XID_ERRORS_COUNT", 1, xid=79), "unhealthy"),
        (dcgm("DCGM_EXP_XID_ERRORS_COUNT", 0), "healthy"),
        (quiet_page(1) + dcgm("DCGM_EXP_XID_ERRORS_COUNT", 1), "warning"),
        (quiet_page(1) + dcgm("DCGM_EXP_XID_ERRORS_TOTAL", 1, xid=79), "unhealthy"),
        (dcgm("ECC_DBE_VOL_TOTAL", 0) + dcgm("XID_ERROR", 79), "unhealthy"),
        (dcgm("ECC_DBE_VOL_TOTAL", 0) + dcgm("ROW_REMAP_FAILED", 1), "unhealthy"),
        (dcgm("PAGE_RETIRED_PENDING", 1), "warning"),
        (dcgm("PCIE_REPLAY_TOTAL", 0) + dcgm("FB_USED_BYTES", 80 << 30), "healthy"),
        (dcgm("dcgm_xid_errors", 79), "unhealthy"),
        (dcgm("XID_ERRORS", 79) + dcgm("XID_ERRORS", 0), "unhealthy"),
        (quiet_page(1) + f'DCGM_FI_DEV_NVLINK_X{{nvlink="1",gpu="0",gpu_uuid="{UUIDS[0]}"}} 0\n', "healthy"),
        ('pcie_speed{gpu_id="0"} 32\ngpu_health{gpu_id="0"} 0\n', "unhealthy"),
        ('gpu_health{gpu_id="0"} 0\ngpu_health{gpu_id="0"} 1\n', "unhealthy"),
        (dcgm("DCGM_EXP_GPU_HEALTH_STATUS", 10, health_watch="PCIE"), "warning"),
        (dcgm("DCGM_EXP_GPU_HEALTH_STATUS", 20, health_watch="MEM"), "unhealthy"),
        ('gpu_health{gpu_id="0"} 1\n', "healthy"),
        ('amd_gpu_health{gpu_id="0"} 0\n', "unhealthy"),
        ('site_gpu_health{GPU_ID="0"} 1\nsite_gpu_ecc_uncorrect_total{GPU_ID="0"} 1\n', "warning"),
    ],
)
def test_series(read, line, state):
    assert states(read(line)) == [state]


@pytest.mark.parametrize(
    ("labels", "workload"),
    [
        ({"pod": "p", "namespace": "t"}, ["t/p"]),
        ({"pod_name": "p", "pod_namespace": "t"}, ["t/p"]),
        ({"job": "j", "pod": "dcgm-exporter-x", "exported_pod": "p", "exported_namespace": "t"}, ["t/p"]),
        ({"job": "j", "pod": "dcgm-exporter-x", "namespace": "o"}, []),
        ({"pod": "", "namespace": ""}, []),
    ],
)
def test_label_spellings(read, labels, workload):
    (row,) = read(quiet_page(1, Hostname=None, hostname="n9", **labels))
    assert (row["node"], row["workload"]) == ("n9", workload)


@pytest.mark.parametrize(
    ("inside", "state"),
    [
        ("<ecc_errors><volatile><dram_uncorrectable>1</dram_uncorrectable></volatile></ecc_errors>", "unhealthy"),
        ("<ecc_errors><volatile><double_bit><total>1</total></double_bit></volatile></ecc_errors>", "unhealthy"),
        ("<ecc_errors><aggregate><dram_uncorrectable>9</dram_uncorrectable></aggregate></ecc_errors>", "healthy"),
        ("<remapped_rows><remapped_row_failure>Yes</remapped_row_failure></remapped_rows>", "unhealthy"),
        ("<remapped_rows><remapped_row_pending>Yes</remapped_row_pending></remapped_rows>", "warning"),
        ("<gpu_recovery_action>Reset</gpu_recovery_action>", "unhealthy"),
        ("<gpu_recovery_action>None</gpu_recovery_action>", "healthy"),
        ("<gpu_recovery_action>Drain P2P</gpu_recovery_action>", "warning"),
        (
            "<gpu_recovery_action>None</gpu_recovery_action><gpu_recovery_action>Reset</gpu_recovery_action>",
            "unhealthy",
        ),
        ("<ecc_errors><unrepairable_memory>Yes</unrepairable_memory></ecc_errors>", "unhealthy"),
        ("<remapped_rows><remapped_row_failure>Unknown Error</remapped_row_failure></remapped_rows>", "unknown"),
        ("<fan_speed>GPU is lost</fan_speed>", "unhealthy"),
        ("<r><clocks_event_reason_hw_slowdown>Active</clocks_event_reason_hw_slowdown></r>", "warning"),
        ("<r><clocks_event_reason_sw_power_cap>Active</clocks_event_reason_sw_power_cap></r>", "healthy"),
    ],
)
def test_nvidia_smi(read, inside, state):
    assert states(read(smi(inside))) == [state]


def test_a_gpu_that_nvidia_smi_cannot_open_gets_a_row(read):
    found = read("Unable to determine the device handle for GPU0000:2B:00.0: GPU is lost.\n" + smi())
    assert [(row["pci"], row["state"]) for row in found] == [("0000:1b:00.0", "healthy"), ("0000:2b:00.0", "unhealthy")]


def test_dcgm_diagnostics_tell_hardware_from_set_up(read):
    def failed(index, category):
        return {"entity_id": index, "status": "Fail", "warnings": [{"warning": "why", "error_category": category}]}

    old = {"gpu_id": "4", "status": "Fail", "warnings": "in words"}
    report = diag({"entity_id": 0, "status": "Pass"}, failed(1, 10), failed(2, 3), {"gpu_id": 3, "status": "Skip"}, old)
    assert states(read(report)) == ["healthy", "unhealthy", "warning", "unknown", "unhealthy"]
    as_a_whole = diag({"entity_id": 0, "status": "Pass"}, test_summary={"status": "Fail"})
    assert [(row["gpu"], row["state"]) for row in read(as_a_whole)] == [(0, "healthy"), (None, "unhealthy")]


@pytest.mark.parametrize("order", [1, -1])
def test_files_merge_and_the_worst_evidence_wins(read, order):
    log = xid_line(79, pci="0000:2b:00") + xid_line(48, pci="0001:2b:00")
    found = read(*[quiet_page(), log, smi(), diag({"entity_id": 0, "status": "Warn"})][::order])
    assert [(row["gpu"], row["uuid"], row["serial"], row["state"], row["xids"]) for row in found] == [
        (0, UUIDS[0], "1650000000001", "warning", []),
        (1, UUIDS[1], None, "unhealthy", [79]),
        (None, None, None, "unhealthy", [48]),
    ]


def test_an_address_that_two_nodes_have_blames_neither(read):
    pages = (quiet_page(1), quiet_page(1, Hostname="n2", UUID=UUIDS[3]))
    assert states(read(*pages, xid_line(79))) == ["healthy", "healthy", "unhealthy"]
    assert states(read(*pages, xid_line(79, prefix="Mar 03 01:02:03 n2 kernel: "))) == ["healthy", "unhealthy"]


SAVED = [
    quiet_page() + dcgm("XID_ERRORS", 79),
    'gpu_health{gpu_id="0",serial_number="69"} 0\n',
    xid_line(48),
    smi("<remapped_rows><remapped_row_failure>Yes</remapped_row_failure></remapped_rows>"),
    diag({"entity_id": 0, "status": "Fail"}),
]
KEY = re.compile(r'(?<=[{,])\w+(?==")|^\w+(?=\{)|(?<=<)/?\w+|"[\w ]+"(?=:)', re.MULTILINE)
HABITS = {
    "powershell": lambda text: f"PS C:\\> ssh n1 tool\n{text}PS C:\\> ".replace("\n", "\r\n").encode("utf-16"),
    "prompts": lambda text: f"\ufeff[root@n1 ~]# tool | grep -E 'NVRM: Xid|gpu'\n{text}\n[root@n1 ~]# exit\nlogout\n",
    "tabs": lambda text: re.sub(r"(?m)(?<=[}:]) |^ +", "\t", text),
    "indented": lambda text: "    " + text.replace("\n", "\n    "),
    "capitals": lambda text: KEY.sub(lambda key: key[0].upper(), text),
    "no last newline": str.rstrip,
    "after a long log": lambda text: "[ 1.000000] eth0: link becomes ready\n" * 70_000 + text,
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_file_reads_the_same_however_it_was_saved(read, habit):
    for text in SAVED:
        assert read(HABITS[habit](text)) == read(text)


def test_a_log_that_quotes_other_tools_is_still_a_log(read):
    quotes = ("DCGM Diagnostic: failed", "Unable to determine the device handle for GPU0000:2B:00.0: Unknown Error")
    log = "".join(f"Mar 03 01:02:03 n1 agent[7]: {quote}\n" for quote in quotes)
    assert read(log + xid_line(79)) == read(xid_line(79))


def test_a_coloured_log_reads_the_same(read):
    assert read(xid_line(79).replace("NVRM: ", "\x1b[33mNVRM: \x1b[0m\x1b[1m")) == read(xid_line(79))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("Dear support,\n", "none of the files"),
        ("\t Link 0: 25 GB/s\n", "NVLinks. Use the whole output of `nvidia-smi nvlink -s`"),
        ("0, NVIDIA H200, 0\n", "Leave out `noheader`"),
        ("name, ecc.errors.uncorrected.volatile.total\nNVIDIA H200, 0\n", "add index,uuid"),
        ("index, name, gpu_recovery_action\n0, NVIDIA H200, None\n1, NVIDIA H2", "row 2 .* is cut off"),
        ("Name: n1\nRoles: <none>\nCapacity:\n  nvidia.com/gpu: 8\nAllocatable:\n  cpu: 4\n", "cut off"),
        ("| NVIDIA-SMI 580.82.09 |\n", "Use that of `nvidia-smi -q -x`"),
        (quiet_page(1) + "# TYPE DCGM_FI_DEV_XID_ERRORS gauge\n" + dcgm("XID_ERORS", 79), "line 3 is damaged"),
        (quiet_page(1) + "> " + dcgm("XID_ERRORS", 79), "line 2"),
        (diag({"entity_id": 0, "status": "Pass"}, {"entity_id": 0, "status": "Broken"}), "'Broken'"),
        (diag({"entity_id": 0, "status": "Pass"}, later=[{"status": "Fail"}]), "a test has failed"),
        (diag({"entity_id": 0, "status": "Fail", "x": "Pass"}).replace('"x"', '"status"'), "twice"),
        (quiet_page()[:-20], "cut off"),
        (quiet_page()[:-2], "cut off"),
        (quiet_page() + "# TYPE DCGM_FI_DEV_XID_ERRORS gauge\n", "cut off"),
        ("# TYPE up gauge\nup 1\n", "names no GPU"),
        (smi()[:-30], "cut off"),
        ('<!DOCTYPE x [<!ENTITY a "b">]><nvidia_smi_log>&a;</nvidia_smi_log>', "damaged"),
        (diag({"entity_id": 0, "status": "Pass"})[:-9], "not valid JSON"),
        ('{"DCGM Diagnostic": {"runtime_error": "no host engine"}}', "no host engine"),
    ],
)
def test_a_bad_file_is_refused(read, text, cause):
    with pytest.raises(gpuwb.UsageError, match=f"saved-0.*{cause}"):
        read(text)


def test_a_fault_in_a_series_that_names_no_gpu_gets_a_row(read):
    for code, expected in ((0, ["healthy"]), (79, ["healthy", "unhealthy"])):
        assert states(read(quiet_page(1) + f'DCGM_FI_DEV_XID_ERRORS{{Hostname="n1"}} {code}\n')) == expected


def test_amds_part_number_is_no_model(read):
    page = 'gpu_health{gpu_id="0",card_model="102-G30211-0C"} 1\n'
    page += 'gpu_health{gpu_id="1",card_model="102-G30211-0C",card_series="AMD Instinct MI300X OAM"} 1\n'
    assert [row["model"] for row in read(page)] == [None, "AMD Instinct MI300X OAM"]


def test_the_iterations_of_a_diagnostic(read):
    passed, failed = (json.loads(diag({"entity_id": 0, "status": status})) for status in ("Pass", "Fail"))
    for runs, result, state in (
        ([passed] * 2, "Pass", "healthy"),
        ([passed, failed], "Fail", "unhealthy"),
        ([passed, None], "Fail", "unknown"),
    ):
        assert states(read(json.dumps({"Overall Result": result, "iterations": runs}))) == [state]


def test_a_diagnostic_that_stopped_keeps_its_failures_and_vouches_for_nothing(read):
    report = json.loads(diag({"entity_id": 0, "status": "Pass"}, {"entity_id": 1, "status": "Fail"}))
    report["DCGM Diagnostic"]["runtime_error"] = "timed out"
    report["entity_groups"] = [{"entity_group": "GPU", "entities": [{"entity_id": 2}]}]
    assert states(read(json.dumps(report))) == ["unknown", "unhealthy", "unknown"]


@pytest.mark.parametrize(
    ("category", "severity", "state"), [(7, 2, "unhealthy"), (7, 4, "warning"), (13, 5, "unhealthy")]
)
def test_hardware_faults_that_dcgm_files_under_software_or_settings(read, category, severity, state):
    warning = {"warning": "why", "error_category": category, "error_severity": severity}
    assert states(read(diag({"entity_id": 0, "status": "Fail", "warnings": [warning]}))) == [state]


def test_a_card_is_found_by_a_name_that_a_later_file_gave_it(read):
    log = f"[1.0] NVRM: GPU at PCI:0000:1b:00: {UUIDS[0]}\n"
    assert states(read(log, quiet_page(1), diag({"entity_id": 0, "status": "Fail"}))) == ["unhealthy"]


def test_a_log_line_with_no_code_counts_against_its_gpu(read):
    for line in (xid_line(79)[:43], "[1.0] NVRM: GPU 0000:1b:00.0: RmInitAdapter failed! (0x22:0x56:762)\n"):
        assert states(read(quiet_page(1), line)) == ["warning"]


def test_a_log_never_says_healthy(read):
    assert states(read(f"[1.0] NVRM: GPU at PCI:0000:1b:00: {UUIDS[0]}\n")) == ["unknown"]
    assert states(read(xid_line(79)[:40])) == ["warning"]


def test_the_command(tmp_path):
    (tmp_path / "page").write_text(quiet_page())
    (tmp_path / "log").write_text(xid_line(79))
    found = listed("health", "--from", "page", "--from", "log")
    assert [(row["gpu"], row["state"], row["xids"]) for row in found] == [(0, "unhealthy", [79]), (1, "healthy", [])]
    assert "missing" in refused("health", "--from", "missing")
