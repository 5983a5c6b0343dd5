"""The output of `amd-smi metric`, `static` and `list`, as text, JSON or CSV."""

import re

from gpuwb.files.reading import objects_in
from gpuwb.health.readers.layouts import (
    Fields,
    csv_rows,
    first_stated,
    flattened,
    indented_fields,
    json_documents,
    values_of,
)
from gpuwb.health.rules.counters import counter_findings
from gpuwb.health.rules.faults import Fault
from gpuwb.health.rules.findings import silence
from gpuwb.health.rules.observations import Observation, pci_address
from gpuwb.model.results.records import Counters, Gpu

_SOURCE = "amd-smi"
_FLAGS = re.MULTILINE | re.IGNORECASE
TEXT = re.compile(r"^[ \t]*+GPU:[ \t]++([0-9]{1,3})[ \t]*+$", _FLAGS)
JSON = re.compile(
    r'"gpu"\s*+:\s*+[0-9]++\s*+,\s*+"(?:ecc|ecc_blocks|asic|bdf|usage|power)"|"total_uncorrectable(?:_count)?"', _FLAGS
)
CSV = re.compile(r'^(?=[^\n]{0,4000}?uncorrectable)[ \t"]*+(?:timestamp"?[,;\t]"?)?gpu"?[,;\t][\w,;\t" ]*+$', _FLAGS)
_COUNT = r"(ecc_)?(total_|cache_)?{0}(_count)?|ecc_blocks?_\w+_{0}(_count)?"


def read_amd_text(text: str) -> list[Observation]:
    return [_observation([("gpu", gpu[1]), *indented_fields(text, gpu)]) for gpu in TEXT.finditer(text)]


def read_amd_json(text: str, place: str) -> list[Observation]:
    """Since ROCm 7 the list lies under `gpu_data`."""
    documents = objects_in(list(json_documents(text, place)), place)
    listed = (document.get("gpu_data", document) for document in documents)
    cards = [flattened(card) for card in objects_in(list(listed), place)]
    return [_observation(fields) for fields in cards if values_of(fields, "gpu")]


def read_amd_csv(text: str) -> list[Observation]:
    return [_observation(row) for header in CSV.finditer(text) for row in csv_rows(text, header, "amd-smi's CSV")]


def _observation(fields: Fields) -> Observation:
    def count(pattern: str) -> int | None:
        return max(
            (int(value) for value in values_of(fields, pattern) if re.fullmatch("[0-9]{1,18}", value)), default=None
        )

    index = count("gpu")
    gpu = Gpu(
        index=index if index is not None and index < 10_000 else None,
        vendor="amd",
        model=first_stated(fields, "asic_market_name"),
        pci=pci_address(first_stated(fields, "(bus_)?bdf") or ""),
        serial=first_stated(fields, "board_product_serial"),
    )
    errors, corrected, deferred = (count(_COUNT.format(kind)) for kind in ("uncorrectable", "correctable", "deferred"))
    findings = counter_findings(_SOURCE, Counters(uncorrectable_errors=errors, corrected_errors=corrected), "amd")
    findings += [Fault.AMD_DEFERRED.finding(_SOURCE, deferred)] if deferred else []
    if errors is None:
        findings.append(silence(_SOURCE, "it gives no error counter for this GPU", "Save `amd-smi metric --ecc`."))
    return Observation(gpu, findings=findings, is_conclusive=errors is not None)
