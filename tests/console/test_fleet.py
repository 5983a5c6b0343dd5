"""Picking and marking nodes, and what the console says of trouble."""

import logging
import re
import secrets
import threading
from datetime import UTC, datetime

import ipywidgets as widgets

import gpuwb

HOSTILE = '<img src=x onerror="alert(1)">'


def listed(user):
    return [tick.description for tick in user.shown(widgets.Checkbox)]


def test_every_page_names_the_cluster_and_says_that_it_is_simulated(wb, sit):
    user = sit(wb)
    for page in ("Fleet", "Test", "Progress", "Results", "Health", "Events"):
        user.go(page)
        assert "gpuwb-sandbox Simulated: no real GPU namespace gpuwb" in user.text
        assert "Error:" not in user.text


def test_filters_narrow_the_list_and_hidden_picks_are_counted(wb, node, tenant, sit):
    rack = secrets.token_hex(3)
    idle, busy, _ = node(name="001", labels={"rack": rack}), node(model="NVIDIA L4", labels={"rack": rack}), node()
    tenant(busy, nodeName=busy)
    user = sit(wb)
    user.set("Label selector", f"rack={rack}")
    assert listed(user) == ["001", busy]
    user.set(idle, True)
    user.set("Show", "In use")
    assert listed(user) == [busy]
    assert "1 node picked: 001 (1 filtered out)" in user.text
    user.set("Search", "h100")
    assert "No node matches." in user.text
    assert user.console.picked == ["001"]


def test_a_fleet_reaches_the_browser_a_page_at_a_time(wb, node, sit):
    names = [node(gpus=1, name=f"n{number:02}", labels={"size": "large"}) for number in range(30)]
    user = sit(wb)
    user.set("Label selector", "size=large")
    user.press("Next")
    assert listed(user) == names[10:20]
    user.set("n12", True)
    user.press("Previous")
    assert not any(tick.value for tick in user.shown(widgets.Checkbox))
    user.set("Search", "n2")
    user.press("Pick all 10")
    assert user.console.picked == ["n12", *names[20:]]
    user.set("Search", "")
    user.press("Pick all 30")
    user.go("Test")
    assert "30 nodes picked" in user.text
    assert "nodes" not in user.command("python")


def test_racks_are_shown_searched_and_grouped_and_a_failure_leads_to_triage(wb, node, sit):
    sound = node(name="a-sound", labels={"rack": "r18"})
    faulty = node(name="b-faulty", labels={"rack": "r17"}, faults={1: "stuck-bit"})
    wb.test("mem", nodes=faulty).wait()
    user = sit(wb)
    user.set("Search", "r18")
    assert (listed(user), "rack=r18" in user.text) == ([sound], True)
    user.set("Search", "")
    user.set("Group by", "rack")
    assert listed(user) == [faulty, sound]
    assert re.search("rack=r17: 1 node, 1 failed .*GPU 1: .*Faulty memory.* rack=r18: 1 node", user.text)
    user.press("Triage")
    assert re.search(rf"{faulty} \(context gpuwb-sandbox\): unhealthy Next step", user.text)


def test_a_mistyped_selector_lists_nothing_to_pick(wb, node, sit):
    name = node(labels={"rack": "r17"})
    user = sit(wb)
    user.pick(name)
    user.set("Label selector", "rack: r17")
    assert "“rack: r17” is not a label selector" in user.text
    assert (listed(user), user.console.picked, user.find("Pick all").disabled) == ([], [], True)
    user.set("Label selector", "rack=r17")
    assert (listed(user), "not a label selector" in user.text) == ([name], False)


def test_a_label_is_set_only_once_confirmed(wb, node, view, sit):
    name, other = node(labels={"old": "yes"}), node()
    user = sit(wb)
    user.pick(name)
    user.set("Labels", "burn-in=001 old-")
    user.press("Label…")
    user.press("Go back")
    user.press("Label…")
    assert "Label 1 node on context gpuwb-sandbox?" in user.text
    assert "burn-in" not in view.labels(name)
    user.press("Label 1 node")
    assert (view.labels(name)["burn-in"], "old" in view.labels(name)) == ("001", False)
    assert "burn-in" not in view.labels(other)


def test_quarantine_and_release_are_confirmed_for_the_nodes_that_were_shown(wb, node, view, sit):
    name, other = node(), node()
    user = sit(wb)
    user.pick(name)
    user.set("Reason", HOSTILE)
    user.press("Quarantine…")
    stale = user.find("Quarantine 1 node")
    user.pick(other)
    stale.click()
    user.set(other, False)
    assert not user.has("Quarantine 1 node")
    assert "gpuwb/quarantined" not in view.labels(name)

    user.press("Quarantine…")
    user.press("Quarantine 1 node")
    assert ["gpuwb/quarantined" in view.labels(item) for item in (name, other)] == [True, False]
    assert HOSTILE in user.text
    assert "<img" not in user.markup
    user.set("Search", "")
    user.set("Show", "Quarantined")
    assert listed(user) == [name]

    user.press("Release…")
    assert "gpuwb/quarantined" in view.labels(name)
    user.press("Release 1 node")
    assert "gpuwb/quarantined" not in view.labels(name)
    user.press("Release…")
    assert "Nothing would change." in user.text


def test_health_shows_the_unhealthy_gpu_first_and_triages_it(wb, sandbox, node, sit):
    name = node()
    sandbox.set_health(name, 1, healthy=False)
    user = sit(wb)
    user.pick(name)
    user.go("Health")
    assert "Of 2 GPUs: 1 unhealthy, 1 healthy." in user.text
    assert user.text.index("GPU 1") < user.text.index("GPU 0")
    user.press("Triage")
    assert f"{name} (context gpuwb-sandbox): unhealthy" in user.text


def test_the_clusters_text_stays_text(wb, node, view, sit):
    name = node()
    event = {
        "metadata": {"generateName": "amd-test-runner-"},
        "involvedObject": {"kind": "Pod", "name": "runner", "namespace": "gpuwb"},
        "source": {"component": "amd-test-runner", "host": name},
        "reason": "TestConfigError",
        "message": HOSTILE,
        "lastTimestamp": f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}",
    }
    made = view.api.send("POST", view.path("events"), body=event).json()
    try:
        user = sit(wb)
        user.pick(name)
        user.go("Events")
    finally:
        view.api.delete(f"{view.path('events')}/{made['metadata']['name']}")
    assert HOSTILE in user.text
    assert "<img" not in user.markup
    user.set("Reason", "TestPassed")
    assert HOSTILE not in user.text


def test_errors_and_warnings_appear_in_the_console(wb, node, sit, monkeypatch):
    name = node()
    user = sit(wb)
    user.pick(name)
    user.set("Labels", "<b>")
    user.press("Label…")
    assert "Error: '<b>' is neither KEY=VALUE" in user.text
    user.set("Labels", "a=b")
    assert "Error" not in user.text

    def break_down(**_):
        logging.getLogger("gpuwb.health").warning("an exporter is silent")
        raise KeyError(HOSTILE)

    monkeypatch.setattr(wb, "health", break_down)
    user.go("Health")
    assert "Warning: an exporter is silent" in user.text
    assert f"Error: KeyError: '{HOSTILE}' Traceback" in user.text
    assert "<img" not in user.markup
    user.press("Dismiss")
    assert "Error" not in user.text


def test_a_plan_that_arrives_after_the_settings_changed_is_not_offered(wb, node, sit, monkeypatch):
    name = node()
    user = sit(wb)
    user.pick(name)
    user.go("Test")
    edited = threading.Event()
    monkeypatch.setattr(wb, "plan", lambda **options: edited.wait(60) and gpuwb.Workbench.plan(wb, **options))
    user.find("Show the plan").click()
    user.find("Iterations").value = "2"
    edited.set()
    user.settle()
    assert not user.has("Start the test")
    user.press("Show the plan")
    assert user.has("Start the test")


def test_a_failed_node_goes_from_quarantine_back_to_service(wb, sandbox, node, view, sit):
    name = node(faults={1: "stuck-bit"})
    user = sit(wb)
    user.start("mem", name)
    user.sees("1 failed")
    user.go("Health")
    assert "1 unhealthy, 1 healthy" in user.text
    user.go("Fleet")
    assert "GPU 1: Faulty memory" in user.text
    user.set("Reason", "ticket 12")
    user.press("Quarantine…")
    user.press("Quarantine 1 node")
    assert re.search(r"Quarantined by admin.*: ticket 12", user.text)

    sandbox.replace(name, 1)
    user.press("Retest and release…")
    assert ("mem,acceptance" in user.markup, "gpuwb/quarantined" in view.labels(name)) == (True, True)
    user.press("Start the test")
    assert user.console.campaigns[-1].wait().verdict == "pass"
    user.go("Fleet")
    assert (view.labels(name)["gpuwb/verdict"], "gpuwb/quarantined" in view.labels(name)) == ("pass", False)
    assert "Quarantined by" not in user.text
