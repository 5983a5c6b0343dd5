"""A site's own container as an action, with real Jobs on the sandbox."""

import os
import random
import signal
import zipfile
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

import gpuwb
from gpuwb.cluster.client.api import ApiError
from gpuwb.cluster.results.record_store import find_record
from gpuwb.history.store import LOCAL, History
from gpuwb.history.voting import revised_by_vote
from gpuwb.model.names import run_id
from gpuwb.model.results.packing import pack, unpack
from gpuwb.workbench.facade import connection_of
from tests.clusters import by_gpu, reasons
from tests.health.test_tools import dcgmi
from tests.waiting import wait_for


def recipe(script=None, *, before=(), **action):
    container = {"kind": "container", "image": "sandbox/host", "command": ["sh", "-c", script], "seconds": 60} | action
    Path("site.yaml").write_text(yaml.safe_dump({"name": "site", "actions": [*before, container]}))
    return "site.yaml"


def by_node(result):
    return dict(result.table()[["node", "verdict"]].to_numpy())


def verdicts_when_thinned(records):
    """After the vote, at each step of thinning that these wordy records go through."""
    noise = random.Random(1).randbytes(2000).hex()
    wordy = [replace(record, output=noise) for record in records]
    by_loss = {}
    for limit in range(500, len(pack(wordy[0])), 10):
        thinned = [unpack(pack(record, limit)) for record in wordy]
        if len(losses := {record.warnings for record in thinned}) == 1:
            revised = {record.run: record for record in revised_by_vote(thinned, History(LOCAL))}
            by_loss[losses.pop()] = tuple(revised.get(record.run, record).verdict for record in thinned)
    return set(by_loss.values())


def test_a_script_fails_one_node_of_three_and_a_retest_asks_before_it_runs_that_again(wb, node, view, tmp_path):
    a, bad, c = (node(1) for _ in range(3))
    script = f'[ "$NODE_NAME" != {bad} ] || [ -e {tmp_path}/mended ] || {{ echo "<b>loss</b> is NaN"; exit 7; }}'
    result = wb.test(recipe(script), quarantine=True).wait()
    assert by_node(result) == {a: "pass", bad: "fail", c: "pass"}
    assert "exited with status 7" in reasons(result)
    page = result.report("site.html").read_text()
    assert ("&lt;b&gt;loss&lt;/b&gt; is NaN" in page, "<b>loss" in page) == (True, False)
    assert (view.labels(bad)["gpuwb/verdict"], view.labels(bad)["gpuwb/quarantined"]) == ("fail", "true")
    view.assert_clean(a, bad, c)
    with zipfile.ZipFile(wb.evidence(result.table().set_index("node")["uuid"][bad])) as archive:
        assert not any(b"NaN" in archive.read(name) for name in archive.namelist() if name != "summary.html")

    (tmp_path / "mended").touch()
    unasked = wb.plan(nodes=bad, retest=True)
    (warning,) = (text for text in unasked.warnings if "sandbox/host" in text)
    assert list(unasked.table()["recipe"]) == ["acceptance"]
    assert wb.retest(bad, release=True, accept=warning.split()[-1]).wait().verdict == "pass"
    assert view.labels(bad)["gpuwb/verdict"] == "pass"


def test_the_odd_digest_of_three_fails_and_two_cannot_be_told_apart(wb, node, view, tmp_path):
    a, odd, c = (node() for _ in range(3))
    site = recipe(
        f'echo "on $NODE_NAME"; [ "$NODE_NAME" = {odd} -a ! -e {tmp_path}/mended ] && echo 0.31 || echo 0.30',
        parser="digest",
    )
    assert by_node(wb.test(site, nodes=[a, odd]).wait()) == {a: "error", odd: "error"}
    campaign = wb.test(site, detach=True)
    wait_for(lambda: not any(view.of(name, "leases") for name in (a, odd, c)))
    assert "pass" not in {view.labels(name).get("gpuwb/verdict") for name in (a, odd, c)}
    stored = [find_record(connection_of(wb).cluster, run_id(campaign.id, name, 1)) for name in (a, odd, c)]
    assert verdicts_when_thinned(stored) == {("pass", "fail", "pass"), ("skipped",) * 3}
    assert by_node(campaign.wait()) == {a: "pass", odd: "fail", c: "pass"}
    assert [view.labels(name)["gpuwb/verdict"] for name in (a, odd, c)] == ["pass", "fail", "pass"]
    assert by_node(wb.test(site, nodes=odd).wait()) == {odd: "skipped"}
    (tmp_path / "mended").touch()
    (asked,) = (text for text in wb.plan(nodes=odd, retest=True).warnings if "--accept" in text)
    assert by_node(wb.retest(odd, release=True, accept=asked.split()[-1]).wait()) == dict.fromkeys((a, odd, c), "pass")
    assert view.labels(odd)["gpuwb/verdict"] == "pass"
    with pytest.raises(gpuwb.UsageError, match="one node at a time"):
        wb.watch(sweep=site)


def test_the_drivers_counters_count_and_a_lost_gpu_keeps_the_container_from_starting(wb, node, tmp_path):
    lone, pair, sick = (
        node(1, faults={0: "lost"}),
        node(faults={0: "lost"}),
        node(1, faults={0: "reset-needed"}),
    )
    table = wb.test(recipe(f"touch {tmp_path}/$NODE_NAME")).wait().table().set_index("node")
    assert [list(table["verdict"][[name]]) for name in (lone, pair, sick)] == [
        ["fail"],
        ["fail", "interrupted"],
        ["fail"],
    ]
    assert "the container was not started, because" in table["reason"][pair].iloc[1]
    assert not any((tmp_path / name).exists() for name in (lone, pair))


def test_earlier_actions_outlive_the_second_runner(wb, sandbox, node, view):
    name = node(1)
    campaign = wb.test(recipe("sleep 600", before=[{"kind": "memory", "seconds": 1}]), detach=True)
    wait_for(lambda: [pod["status"]["phase"] for pod in view.of(name, "pods")] == ["Running"])
    os.kill(sandbox.pod_pid("gpuwb", view.of(name, "pods")[0]["metadata"]["name"]), signal.SIGKILL)
    result = campaign.wait()
    assert (result.verdict, "memory" in set(result.measurements()["action"])) == ("interrupted", True)
    view.assert_clean(name)


def test_a_failure_on_every_node_is_the_tests_own(wb, node):
    names = node(1), node(1)
    result = wb.test(recipe("exit 1"), quarantine=True).wait()
    assert (by_node(result), "failed on all 2 nodes" in reasons(result)) == (dict.fromkeys(names, "error"), True)
    alone = wb.test(recipe(f'[ "$NODE_NAME" = {names[0]} ] && exit 1 || exit 127'), quarantine=True).wait()
    assert (by_node(alone), "on no other node" in reasons(alone)) == (dict.fromkeys(names, "error"), True)
    assert wb.nodes()["quarantined_by"].isna().all()


@pytest.mark.parametrize(
    ("action", "verdict", "words"),
    [
        ({"image": "unpullable"}, "error", "cannot be pulled"),
        ({"command": ["no-such-program"]}, "error", "could not start"),
        ({"image": "example/trainer"}, "error", "executes no image"),
        ({"seconds": 1}, "timeout", "1 s ran out"),
    ],
)
def test_what_cannot_run_or_finish_ends_with_no_client(wb, node, view, action, verdict, words):
    name = node(1)
    campaign = wb.test(recipe("sleep 600", **action), detach=True)
    wait_for(lambda: view.events(name))
    wait_for(lambda: all(pod["status"]["phase"] == "Failed" for pod in view.of(name, "pods")))
    result = campaign.wait()
    assert (result.verdict, words in reasons(result)) == (verdict, True), reasons(result)
    view.assert_clean(name)


def test_a_tool_names_its_gpu_after_our_own_actions_and_its_output_is_evidence(wb, node, tmp_path):
    node(3, faults={0: "stuck-bit"})
    (tmp_path / "said").write_text(dcgmi("Pass", "Fail", "Pass"))
    result = wb.test(recipe(f"cat {tmp_path}/said", parser="dcgmi", before=[{"kind": "memory", "seconds": 1}])).wait()
    assert by_gpu(result, "verdict") == [(0, "fail"), (1, "fail"), (2, "pass")]
    with zipfile.ZipFile(wb.evidence(result.table()["uuid"][1])) as archive:
        assert archive.read("output/run-1.txt").decode() == (tmp_path / "said").read_text()
        assert b"gpuwb run recipe.yaml --node NODE" in archive.read("summary.html")


def test_it_has_no_token_and_stops_for_a_tenants_claim(wb, node, view, claimant, tmp_path):
    name, other = node(dra=True), node(1)
    campaign = wb.test(recipe("sleep 600"), detach=True)
    wait_for(
        lambda: [pod["status"]["phase"] for one in (name, other) for pod in view.of(one, "pods")] == ["Running"] * 2
    )
    (pod,), (others,) = view.of(name, "pods"), view.of(other, "pods")
    assert [mount["mountPath"] for mount in pod["spec"]["containers"][1]["volumeMounts"]] == ["/dev/shm"]
    with pytest.raises(ApiError, match="only its own pod"):
        view.api_of("gpuwb-runner", tmp_path, pod["metadata"]["name"]).delete(
            f"{view.path('pods')}/{others['metadata']['name']}"
        )
    claimant(name, 0).running()
    wait_for(lambda: not view.of(name, "pods"))
    assert "has claimed a GPU" in reasons(campaign.cancel())


def test_whoever_attaches_is_shown_the_container_and_must_agree(wb, node, tmp_path):
    from gpuwb.campaign.planning.stored import store_plan
    from gpuwb.workbench.handles.campaigns import launch_of

    node(1)
    launch = launch_of(wb.plan(recipe(f"touch {tmp_path}/ran"), campaign="theirs"))
    store_plan(launch.connection.cluster, launch.data)
    with pytest.raises(
        gpuwb.UsageError, match=r'the image sandbox/host with the command \["sh", "-c", "touch'
    ) as refusal:
        wb.attach("theirs")
    with pytest.raises(gpuwb.UsageError, match="--accept"):
        wb.attach("theirs", accept="yes")
    assert not (tmp_path / "ran").exists()
    assert wb.attach("theirs", accept=str(refusal.value).split()[-1]).wait().verdict == "pass"
    assert (tmp_path / "ran").exists()


def test_where_it_cannot_run_is_said_beforehand(wb, node):
    node()
    assert "vendor's GPUs" in wb.plan("rvs").table()["reason"][0]
    for plan, words in [
        (lambda: wb.plan("dcgm_r1", iterations=2), "one container, once"),
        (lambda: gpuwb.local().plan("dcgm_r1", device="sim"), "needs a cluster"),
    ]:
        with pytest.raises(gpuwb.UsageError, match=words):
            plan()
