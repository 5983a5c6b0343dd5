"""The log of NVIDIA's device plugin, and of GKE's."""

import re

from gpuwb.health.rules.faults import Fault
from gpuwb.health.rules.findings import silence
from gpuwb.health.rules.observations import Observation
from gpuwb.health.rules.xids import xid_finding
from gpuwb.model.results.records import Gpu

_SOURCE = "device plugin"
MARK = re.compile(
    r"XidCriticalError: Xid=(?P<xid>[0-9]{1,6})(?P<rest>.{0,300})|device marked unhealthy:(?P<device>.{0,100})"
    r"|(?P<start>Registered device plugin for ')",
    re.IGNORECASE,
)
_UUID = re.compile(r"(?:GPU|MIG)-[0-9a-fA-F-]{36}")


def read_plugin_log(text: str) -> list[Observation]:
    """A plugin that registers again offers every GPU anew. The XIDs that it saw before still stand."""
    xids: dict[tuple[Gpu, int], None] = {}
    withdrawn: dict[Gpu, None] = {}
    for line in MARK.finditer(text):
        uuid = _UUID.search(line["rest"] or line["device"] or "")
        gpu = Gpu(uuid=uuid[0], vendor="nvidia") if uuid else Gpu()
        if line["start"]:
            withdrawn.clear()
        elif line["xid"]:
            xids[gpu, int(line["xid"])] = None
        if line["device"] is not None or "unhealthy" in (line["rest"] or ""):
            withdrawn[gpu] = None
    observations = [Observation(gpu, findings=[xid_finding(_SOURCE, xid)]) for gpu, xid in xids]
    observations += [Observation(gpu, findings=[Fault.WITHDRAWN.finding(_SOURCE)]) for gpu in withdrawn]
    return observations or [Observation(Gpu(), findings=[silence(_SOURCE, "its log shows no withdrawn GPU")])]
