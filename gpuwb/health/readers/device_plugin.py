"""The log of NVIDIA's device plugin, and of GKE's."""

import re

from gpuwb.health.rules.faults import Fault
from gpuwb.health.rules.findings import silence
from gpuwb.health.rules.observations import Observation
from gpuwb.health.rules.xids import xid_finding
from gpuwb.model.results.records import Gpu

_SOURCE = "device plugin"
MARK = re.compile(
    r"XidCriticalError: Xid=(?P<xid>[0-9]{1,6})(?P<rest>.{0,300})"
    r"|(?:'(?P<resource>[^'\n]{1,80})' )?device marked unhealthy:(?P<device>.{0,100})"
    r"|Registered device plugin for '(?P<start>[^'\n]{1,80})",
    re.IGNORECASE,
)
_UUID = re.compile(r"(?:GPU|MIG)-[0-9a-fA-F-]{36}")


def read_plugin_log(text: str) -> list[Observation]:
    """A plugin that registers again offers each GPU of that resource anew. The XIDs that it saw before still stand."""
    xids: dict[tuple[Gpu, int], None] = {}
    # With its resource, where the line names that.
    withdrawn: dict[Gpu, str | None] = {}
    for line in MARK.finditer(text):
        uuid = _UUID.search(line["rest"] or line["device"] or "")
        gpu = Gpu(uuid=uuid[0], vendor="nvidia") if uuid else Gpu()
        if line["start"]:
            withdrawn = {gpu: resource for gpu, resource in withdrawn.items() if resource not in (None, line["start"])}
        elif line["xid"]:
            xids[gpu, int(line["xid"])] = None
        if line["device"] is not None or "unhealthy" in (line["rest"] or ""):
            withdrawn[gpu] = line["resource"] or withdrawn.get(gpu)
    observations = [Observation(gpu, findings=[xid_finding(_SOURCE, xid)]) for gpu, xid in xids]
    observations += [Observation(gpu, findings=[Fault.WITHDRAWN.finding(_SOURCE)]) for gpu in withdrawn]
    return observations or [Observation(Gpu(), findings=[silence(_SOURCE, "its log shows no withdrawn GPU")])]
