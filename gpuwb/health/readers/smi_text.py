"""What nvidia-smi prints as text: its table, `-q`, `--query-gpu` as CSV, and its complaints."""

import re
from itertools import islice, takewhile

from gpuwb.errors import GpuwbError
from gpuwb.health.readers.layouts import csv_rows, indented_fields, lines_from
from gpuwb.health.readers.smi_fields import SOURCE, smi_observation, smi_report
from gpuwb.health.rules.counters import counter_findings
from gpuwb.health.rules.faults import Fault
from gpuwb.health.rules.findings import State, silence
from gpuwb.health.rules.observations import Observation, pci_address
from gpuwb.model.results.records import Counters, Gpu

_ADDRESS = r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.[0-9]"
_FLAGS = re.MULTILINE | re.IGNORECASE

QUERY = re.compile(rf"^[ \t]*+GPU[ \t]++({_ADDRESS})[ \t]*+$", _FLAGS)
TABLE = re.compile(
    rf"^[ \t]*+\|[ \t]*+([0-9]{{1,3}})[ \t]++([^|\n]{{1,80}}+)\|"
    rf"[ \t]*+({_ADDRESS})[^|\n]{{0,40}}+\|([^|\n]{{0,40}}+)(\|)?",
    _FLAGS,
)
# A system's log may quote these words, after a prefix of its own. The last is lspci's, which a bug report has.
COMPLAINT = re.compile(
    r"^[ \t]*+(?:Unable to determine the device handle for GPU ?(?:[0-9]{1,3}: )?([0-9A-F:.]{7,20}):[ \t].{0,200}"
    r"|WARNING: infoROM is corrupted at gpu ([0-9A-F:.]{7,20})|No devices were found"
    r"|([0-9A-F:.]{7,20}+) (?:3D|VGA)[^\n]{0,80}NVIDIA[^\n]{0,200}\(rev ff\))",
    _FLAGS,
)
_COLUMN = r'[ \t"]*+[a-z][\w.]{0,80}+(?: \[[^\]\n]{1,9}\])?[ "]*+'
# In lower case. A header with one of these is nvidia-smi's.
CSV_COLUMNS = (
    *("pci.", "pcie.", "ecc.", "memory.", "temperature.", "utilization.", "power.", "clocks_", "clocks.", "fabric."),
    *("remapped_rows.", "retired_pages.", "reset_status.", "gpu_recovery", "gpu_uuid", "gpu_bus_id", "gpu_name"),
    *("gpu_serial", "driver_version"),
)
_OWN_COLUMN = rf"\b(?:uuid\b|{'|'.join(map(re.escape, CSV_COLUMNS))})"
CSV = re.compile(
    rf"^(?={_COLUMN}[,;\t])(?=[^\n]{{0,4000}}?{_OWN_COLUMN}){_COLUMN}(?:[,;\t]{_COLUMN}){{1,300}}+[,; \t]*+$", _FLAGS
)
_ATTACHED = re.compile(r"^[ \t]*+Attached GPUs[ \t]*+:(.*)", _FLAGS)
_DRIVER = re.compile(r"Driver Version[ \t]*+:[ \t]*+([0-9.]{1,20})", _FLAGS)
_MODE = re.compile(r"\s+(On|Off|WDDM|TCC|MCDM|N/A|ERR!)$", re.IGNORECASE)


def read_smi_query(text: str) -> list[Observation]:
    """A bug report, or a loop, has several reports."""
    driver = _DRIVER.search(text)
    parts = _ATTACHED.split(text)
    observations = []
    for attached, report in zip(["", *parts[1::2]], parts[::2], strict=True):
        shared = [("driver_version", driver[1])] if driver else []
        cards = [[("pci_bus_id", gpu[1]), *shared, *indented_fields(report, gpu)] for gpu in QUERY.finditer(report)]
        for fields, seen in zip(cards, smi_report(cards, attached) if cards else (), strict=True):
            names = {name for name, _ in fields}
            # The whole report names the product first and the processes last. With -d it has neither.
            if "product_name" in names and not names & {"processes", "compute_processes"}:
                seen.doubt(silence(SOURCE, "its report is cut off", "Save the whole output of `nvidia-smi -q`."))
            observations.append(seen)
    return observations


def read_smi_table(text: str) -> list[Observation]:
    """It has one counter, and shows no failed repair or request for a reset, so it makes no GPU healthy."""
    observations = []
    for row in TABLE.finditer(text):
        index, name, address, errors, end = row.groups()
        model = _MODE.sub("", name.strip())
        is_named = not model.endswith("...") and "ERR!" not in model
        gpu = Gpu(index=int(index), vendor="nvidia", model=model if is_named else None, pci=pci_address(address))
        count = int(errors) if re.fullmatch(r"\s*[0-9]{1,18}\s*", errors) else None
        findings = counter_findings(SOURCE, Counters(uncorrectable_errors=count))
        below = takewhile(lambda line: line.lstrip().startswith("|"), islice(lines_from(text, row.end()), 1, 3))
        if any("ERR!" in line for line in (row[0], *below)):
            findings.append(Fault.NO_ANSWER.finding(SOURCE, "its table shows ERR!"))
        why = "its table has too little to call a GPU healthy" if end else "its table is cut off"
        observations.append(Observation(gpu, findings=[*findings, silence(SOURCE, why, "Save `nvidia-smi -q`.")]))
    return observations


def read_smi_csv(text: str) -> list[Observation]:
    cards = [
        smi_observation(row) for header in CSV.finditer(text) for row in csv_rows(text, header, "nvidia-smi's CSV")
    ]
    named = [card for card in cards if card.gpu.uuid or card.gpu.pci or card.gpu.serial or card.gpu.index is not None]
    if any(card.state is not State.UNKNOWN for card in cards) and not named:
        raise GpuwbError("nvidia-smi's CSV names no GPU: add index,uuid to --query-gpu")
    return cards if named else []


def read_complaints(text: str) -> list[Observation]:
    """A container that has lost its access to a healthy GPU gets the unknown error too, or finds no device."""
    observations = []
    for line in COMPLAINT.finditer(text):
        unopened, corrupt, unanswering = line.groups()
        fault = Fault.INFOROM if corrupt else Fault.LOST if unanswering or "lost" in line[0] else Fault.NO_ANSWER
        address = pci_address(unopened or corrupt or unanswering or "")
        finding = fault.finding("lspci" if unanswering else SOURCE, line[0].strip())
        observations.append(Observation(Gpu(pci=address, vendor="nvidia") if address else Gpu(), findings=[finding]))
    return observations
