import re
from datetime import UTC, datetime, timedelta

import pytest

import gpuwb
from gpuwb.cluster.client.connection import Cluster
from gpuwb.health.rules.xids import sxid_finding, xid_finding
from gpuwb.history.sync import history_of
from gpuwb.model.gpus.xids import RULES
from gpuwb.model.results.journal import Entry, Happening
from tests.health.cluster import set_status
from tests.in_process import called
from tests.sandbox.pods import Pod, tenant_container


def test_triage_names_the_gpu_its_holder_and_the_next_step_and_changes_nothing(sandbox, node, wb):
    name = node(faults={1: "lost"})
    pod = Pod(sandbox, name, tenant_container(gpus=2)).running()
    sandbox.set_health(name, 1, healthy=False)
    before = [sandbox.api.get(path, dict) for path in (f"/api/v1/nodes/{name}", pod.path)]
    printed, _ = called("triage", name)
    sick, sound = (sandbox.gpus(name)[index].gpu for index in (1, 0))
    for fact in (sandbox.api.credentials.context, sick.uuid, sick.pci, "XID 79", f"Held by    default/{pod.name}"):
        assert fact in printed
    assert sound.uuid not in printed
    assert "1 of 2 allocatable" in printed
    assert printed.count("Next step") == 1
    assert printed.splitlines()[1].startswith("  Next step  GPU 1: Drain the node and reboot")
    assert "Save the evidence with `nvidia-bug-report.sh` first" in printed
    assert [sandbox.api.get(path, dict) for path in (f"/api/v1/nodes/{name}", pod.path)] == before


def test_every_step_that_resets_or_reboots_saves_the_evidence_first():
    findings = [*(xid_finding("log", code) for code in RULES), sxid_finding("log", 1, "Fatal", "", None)]
    steps = {finding.next_step for finding in findings if re.search("(?i)reset|reboot", finding.next_step)}
    assert len(steps) > 4
    assert [step for step in steps if "nvidia-bug-report.sh` first" not in step] == []


def test_a_quarantine_and_a_failure_that_is_only_a_label_are_shown(sandbox, node, wb):
    name = node()
    assert "quarantined" not in str(wb.triage(name))
    wb.quarantine(nodes=[name])
    sandbox.api.patch(f"/api/v1/nodes/{name}", {"metadata": {"labels": {"gpuwb/verdict": "fail"}}})
    found = wb.triage(name)
    assert re.search(r"Node +quarantined", str(found))
    assert found.state == "unhealthy"
    assert found.next_step.startswith(f"See `gpuwb history --node {name}`")


def test_an_open_failure_outranks_a_healthy_exporter(sandbox, node, wb):
    name = node(faults={1: "stuck-bit"})
    wb.test("quick", nodes=[name], device="sim").wait()
    found = wb.triage(name)
    assert list(found.gpus["state"]) == ["healthy", "unhealthy"]
    assert found.gpus["serial"][1] == sandbox.gpus(name)[1].gpu.serial
    assert found.next_step.startswith("GPU 1: ")
    assert str(found).count("quick failed") == 1
    assert " ago]" in str(found)
    assert "gpuwb evidence" not in found.next_step
    wb.test("quick", nodes=[name], device="sim").wait()
    assert f"<code>gpuwb evidence {found.gpus['uuid'][1]}</code>" in wb.triage(name)._repr_html_()


def test_a_cards_past_follows_it_from_another_node(sandbox, node, wb):
    name = node()
    uuid, now = sandbox.gpus(name)[0].gpu.uuid, datetime.now(UTC)
    happenings = [
        (timedelta(days=9), Happening.UNHEALTHY, "elsewhere"),
        (timedelta(days=8), Happening.RECOVERED, "elsewhere"),
        (timedelta(hours=3, minutes=30), Happening.UNHEALTHY, name),
    ]
    history_of(Cluster.open(None, None)).add_entries(
        Entry(id=str(age), time=now - age, happening=happening, node=where, uuid=uuid, gpu=0, why="XID 95")
        for age, happening, where in happenings
    )
    sandbox.set_health(name, 0, healthy=False)
    found = wb.triage(name)
    assert found.gpus["episodes"][0] == 1
    assert "unhealthy on elsewhere: XID 95" in str(found)
    assert "first seen 3 h ago" in str(found)


def test_a_node_that_nothing_speaks_for_is_not_healthy(node, wb):
    assert wb.triage(node()).state == "healthy"
    assert wb.triage(node(exporter=False)).state == "unknown"


def test_outside_text_stays_text(sandbox, node, wb):
    name = node()
    raised = {"type": "AcceleratedHardwareReady", "status": "False", "message": "<script>x</script>\x1b[2J"}
    set_status(sandbox, name, conditions=[{"type": "Ready", "status": "True"}, raised])
    found = wb.triage(name)
    assert "&lt;script&gt;" in found._repr_html_()
    assert "<script>" not in found._repr_html_()
    assert "\x1b" not in str(found)


def test_an_unknown_node_is_refused(wb):
    with pytest.raises(gpuwb.UsageError, match="no node 'absent'"):
        wb.triage("absent")
