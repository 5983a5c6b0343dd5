import subprocess

import pytest
from msgspec.structs import replace

import gpuwb
from gpuwb.campaign.planning.stored import store_plan
from gpuwb.cluster.client import keys
from gpuwb.cluster.nodes.node_labels import remember
from gpuwb.model.gpus.selection import Inventory
from gpuwb.model.results.records import Cause, Gpu, GpuResult
from gpuwb.model.results.verdicts import Verdict
from gpuwb.sandbox.demo.record_factory import event_of
from gpuwb.workbench.facade import connection_of
from gpuwb.workbench.handles.campaigns import launch_of
from tests.commands import ROOT, program
from tests.histories import Card, entry, uuid_of
from tests.in_process import listed
from tests.waiting import wait_for

PAIR = [Card()] * 2
STUCK = [Card(fault="stuck-bit"), Card()]
# So slow that it breaks the floor: a failure that a later pass clears.
CRAWLING = [Card(0.1), Card()]


def faults(report):
    return {row.node: (row.state, row.closed_by) for row in report.table().itertuples()}


def test_an_empty_week_is_not_green(past, here):
    assert (here.fleet_report().verdict, here.fleet_report().exit_status) == ("skipped", 3)
    past.campaign("long-ago", 41.5, {"a": PAIR})

    report = here.fleet_report()

    assert report.verdict == "skipped"
    assert repr(report).startswith("Nothing was tested. 0 of 2 simulated GPUs tested; oldest 41 days.")


def test_it_is_green_only_once_every_gpu_has_passed_in_the_period(past, here):
    past.campaign("all", 10, {"a": PAIR, "b": PAIR})
    past.campaign("half", 2, {"a": PAIR})
    assert repr(here.fleet_report()).startswith("2 GPUs not tested. 2 of 4 simulated GPUs tested; oldest 10 days.")
    past.campaign("rest", 1, {"b": PAIR})
    assert here.fleet_report().verdict == "pass"


def test_faults_are_new_open_or_fixed(past, here):
    past.campaign("long-ago", 30, {"forgotten": CRAWLING})
    past.campaign("mended", 29, {"forgotten": PAIR})
    past.campaign("old", 10, {"lucky": STUCK, "released": STUCK, "replaced": STUCK, "moved": STUCK}, "mem")
    past.campaign("floor", 10, {"retested": CRAWLING, "other-recipe": CRAWLING})
    past.campaign("again", 3, {"retested": PAIR})
    newcomer = [Card(born=("warehouse", 0)), Card()]
    later = {
        "fresh": STUCK,
        "lucky": PAIR,
        "other-recipe": PAIR,
        "replaced": newcomer,
        "elsewhere": [Card(born=("moved", 0))],
    }
    past.campaign("new", 2, later | {"moved": [Card(born=("warehouse", 1)), Card()]}, "mem")
    past.history.add_entries([entry("released", "released", 1)])

    report = here.fleet_report()

    assert faults(report) == {
        "fresh": ("new", None),
        "lucky": ("open", None),
        "moved": ("open", None),
        "other-recipe": ("open", None),
        "released": ("released, not retested", "released"),
        "replaced": ("fixed", "the GPU was replaced"),
        "retested": ("fixed", "passed gst_single again"),
    }
    assert repr(report).startswith("4 open faults.")


def test_a_missing_card_is_a_fault_until_the_node_is_whole(past, here):
    (short,) = past.records("short", 3, {"a": PAIR[:1]})
    missing = GpuResult(gpu=Gpu(), verdict=Verdict.FAIL, reason="1 of 2 GPUs is missing", cause=Cause.LOST)
    past.history.add([replace(short, gpus=(*short.gpus, missing))])
    past.campaign("still-short", 2, {"a": PAIR[:1]})
    assert faults(here.fleet_report()) == {"a": ("new", None)}
    past.campaign("whole", 1, {"a": PAIR})
    assert faults(here.fleet_report()) == {"a": ("fixed", "the whole node passed gst_single")}


def test_a_repeat_offender_is_followed_across_nodes(past, here):
    card = uuid_of("a", 0)
    past.campaign("first", 20, {"a": CRAWLING})
    past.campaign("mended", 19, {"a": PAIR})
    past.campaign("second", 2, {"b": [Card(0.1, born=("a", 0))], "once": CRAWLING})
    # Each set off the test that failed, and so is no further episode.
    past.history.add_entries(
        [entry("unhealthy", "b", 2.01, gpu=0), entry("unhealthy", "once", 2.01, uuid=uuid_of("once", 0))]
    )

    (offender,) = here.fleet_report().table("offenders").itertuples()

    assert (offender.uuid, offender.episodes, offender.incidents, offender.nodes) == (card, 2, 1, ["a", "b"])


def test_a_warning_is_listed_and_outlasts_a_pass_of_another_recipe(past, here):
    past.campaign("links", 2, {"a": [Card(fault="narrow-link"), Card()]}, "pcie")
    past.campaign("memory", 1, {"a": PAIR}, "mem")

    report = here.fleet_report()

    (warning,) = report.table("warnings").itertuples()
    assert (report.verdict, warning.uuid, warning.recipe) == ("warn", uuid_of("a", 0), "pcie")


def test_a_slow_decline_shows_as_drift(past, here):
    for week in range(6):
        past.campaign(f"week-{week}", 36 - 7 * week, {"a": [Card(1 - 0.02 * week), *[Card()] * 7]}, "mem")

    report = here.fleet_report()

    (drift,) = report.table("drift").itertuples()
    assert drift.uuid == uuid_of("a", 0)
    assert drift.change_percent == pytest.approx(-10, abs=2)
    assert report.verdict == "warn"


def test_gpu_hours_count_only_what_falls_in_the_period(past, here, tmp_path):
    past.campaign("earlier", 9, {"a": [Card()] * 8})
    (record,) = past.campaign("sweep", 1, {"a": [Card()] * 8})
    spells = [("quarantined", "a", 8), ("released", "a", 6), ("quarantined", "b", 0.5), ("quarantined", "b", 0.25)]
    past.history.add_entries([entry(*spell, gpus=4) for spell in spells])

    report = here.fleet_report()

    lost = report.table("outages").set_index("node")["gpu_hours"].to_dict()
    assert lost == pytest.approx({"a": 4 * 24, "b": 4 * 12}, abs=0.2)
    spent = 8 * (record.finished - record.started).total_seconds() / 3600
    page = report.report(tmp_path / "week.html").read_text()
    assert f">{spent:.1f}</div>" in page
    assert sum(sum(bar.y) for bar in report.figures()[0].data) == 8


def test_coverage_counts_the_clusters_gpus_that_no_test_has_seen(cluster_past, wb, node):
    tested, untested = node(gpus=2), node(gpus=4)
    cluster_past.campaign("sweep", 1, {tested: PAIR, "deleted": PAIR})
    cluster_past.history.add_entries([entry("quarantined", name, 0.5) for name in ("deleted", untested)])

    report = wb.fleet_report()

    lost = report.table("outages").set_index("node")["gpu_hours"]
    assert "deleted" not in lost
    assert lost[untested] == pytest.approx(4 * 12, abs=0.2)
    coverage = report.table("coverage")
    assert coverage.value_counts(["node", "state"]).to_dict() == {(untested, "never tested"): 4, (tested, "tested"): 2}
    assert "2 of 6 simulated GPUs tested; oldest 1 day; 4 never tested." in repr(report)


def test_the_command_runs_the_notebook_and_indexes_its_report(past, tmp_path):
    past.campaign("sweep", 1, {"001": STUCK}, "mem")
    (tmp_path / "reports").mkdir()

    (fault,) = listed("report")

    (page,) = (tmp_path / "reports").glob("fleet_report-*.html")
    assert (fault["node"], fault["state"], fault["simulated"]) == ("001", "new", True)
    assert "<title>Fleet report: 1 open fault</title>" in page.read_text()
    assert page.with_suffix(".ipynb").exists()
    assert f'href="./{page.name}"' in (tmp_path / "reports" / "index.html").read_text()


def test_plain_papermill_leaves_evidence_and_can_raise(past, tmp_path):
    past.campaign("sweep", 1, {"a": STUCK}, "mem")
    parameters = ["-p", "local", "true", "-p", "evidence", tmp_path / "rma", "-p", "fail_on", "fail"]
    notebook = [program("papermill"), ROOT / "notebooks" / "fleet_report.ipynb", tmp_path / "out.ipynb", *parameters]

    done = subprocess.run(notebook, capture_output=True, text=True, check=False)

    assert done.returncode == 1
    assert "CampaignFailedError: 1 open fault." in done.stderr
    assert [path.name for path in (tmp_path / "rma").iterdir()] == [f"evidence-{uuid_of('a', 0)}.zip"]


def test_another_slice_of_a_card_is_not_its_replacement(past, here):
    failed, passed = past.records("bad", 3, {"a": STUCK[:1]})[0], past.records("good", 1, {"a": PAIR[:1]})[0]
    for record, name in ((failed, "MIG-1"), (passed, "MIG-2")):
        (row,) = record.gpus
        past.history.add([replace(record, gpus=(replace(row, gpu=replace(row.gpu, uuid=name, serial=None)),))])
    assert faults(here.fleet_report()) == {"a": ("new", None)}


def test_a_failure_that_only_the_nodes_label_knows_of_is_no_green(wb, node):
    name = node(labels={"gpuwb/verdict": "fail"})
    report = wb.fleet_report()
    assert (report.verdict, name in set(report.table()["node"])) == ("fail", True)


@pytest.fixture
def sound_node(cluster_past, wb, node):
    """The cluster's only node, whose three GPUs passed yesterday."""
    name = node(gpus=3)
    cluster_past.campaign("sweep", 1, {name: [Card()] * 3})
    assert (wb.fleet_report().verdict, wb.outliers().verdict) == ("pass", "pass")
    return name


def test_with_the_nodes_listed_but_no_sync_nothing_is_green(sound_node, sandbox, view, tmp_path):
    name, rbac = "nodes-only", "/apis/rbac.authorization.k8s.io/v1"
    named = {"metadata": {"name": name}}
    rules = [{"apiGroups": [""], "resources": ["nodes", "pods", "namespaces"], "verbs": ["get", "list"]}]
    subjects = [{"kind": "ServiceAccount", "name": name, "namespace": "gpuwb"}]
    sandbox.api.create(view.path("serviceaccounts"), named)
    sandbox.api.create(f"{rbac}/clusterroles", named | {"rules": rules})
    binding = {"roleRef": {"kind": "ClusterRole", "name": name}, "subjects": subjects}
    sandbox.api.create(f"{rbac}/clusterrolebindings", named | binding)
    limited = gpuwb.connect(kubeconfig=view.kubeconfig_of(name, tmp_path))

    report = wait_for(lambda: (found := limited.fleet_report()) and len(found.notices) == 1 and found)

    assert repr(report).startswith("Not up to date. 3 of 3 simulated GPUs tested")
    assert "configmaps" in report.report(tmp_path / "week.html").read_text()
    for analysis in (report, limited.outliers(), limited.life(uuid_of(sound_node, 0)), limited.timeline(days=0.01)):
        assert analysis.exit_status == 3
        assert analysis.notices[0].startswith("The history is not up to date")


def test_results_from_before_a_node_was_rebuilt_say_nothing_of_it(sound_node, cluster_past, sandbox):
    # The sandbox is exempt, for the sake of its invented past.
    system = "/api/v1/namespaces/kube-system"
    sandbox.api.patch(system, {"metadata": {"labels": {keys.SANDBOX: None}}})
    try:
        real = gpuwb.connect()
        before = real.fleet_report(), real.outliers()
        cluster_past.campaign("rebuilt", 0, {sound_node: [Card(born=("factory", index)) for index in range(3)]})
        after = real.fleet_report(), real.outliers()
    finally:
        sandbox.api.patch(system, {"metadata": {"labels": {keys.SANDBOX: "true"}}})

    assert list(before[0].table("coverage")["state"]) == ["never tested"] * 3
    assert [analysis.verdict for analysis in (*before, *after)] == ["skipped", "skipped", "pass", "pass"]


def test_trouble_that_no_record_tells_of_is_no_green(sound_node, cluster_past, wb, sandbox):
    sandbox.set_health(sound_node, 0, healthy=False)
    report = wb.fleet_report()
    assert (report.verdict, report.notices) == ("warn", (f"The device plugin has withdrawn a GPU on: {sound_node}.",))

    sandbox.set_health(sound_node, 0, healthy=True)
    cluster_past.history.add_events(map(event_of, cluster_past.records("theirs", 0.5, {sound_node: STUCK})))
    report = wb.fleet_report()
    (notice,) = report.notices
    assert (report.verdict, "a failed test that has no record" in notice) == ("warn", True)


def test_a_campaign_that_is_still_under_way_clears_no_roll_out(cluster_past, wb, node):
    done, pending = node(), node()
    cluster_past.campaign("before", 2, {done: PAIR, pending: PAIR})
    store_plan(connection_of(wb).cluster, launch_of(wb.plan(nodes=[done, pending], campaign="after")).data)
    first, second = cluster_past.records("after", 1, {done: PAIR, pending: PAIR})

    cluster_past.history.add([first])
    early = wb.compare("before", "after")
    cluster_past.history.add([second])

    assert (early.exit_status, wb.compare("before", "after").exit_status) == (3, 0)
    assert early.notices[0].startswith("1 of campaign after's 2 runs have not reported.")


def test_a_card_is_listed_by_its_open_failure_and_not_by_a_later_pass(cluster_past, wb, node, sandbox):
    name = node()
    (failed,) = cluster_past.campaign("memory", 2, {name: STUCK}, "mem")
    (passed,) = cluster_past.campaign("links", 1, {name: PAIR}, "pcie")
    for record in (failed, passed):
        remember(sandbox.api, record, Inventory(count=2))

    assert list(wb.gpus()["verdict"]) == ["fail", "pass"]
