"""Campaigns that outlive their console, and a console that outlives the API server."""

import subprocess
import threading

import psutil

import gpuwb
from tests.clusters import verdicts
from tests.commands import command, rows
from tests.waiting import wait_for


def states(wb):
    return dict(wb.campaigns()[["campaign", "state"]].to_numpy())


def test_a_campaign_whose_client_is_gone_is_listed_and_resumed(wb, node, view, sit):
    first, second = node(gpus=1, faults={0: "hang"}, name="left-1"), node(gpus=1, name="left-2")
    arguments = command("run", "mem", "--node", f"{first},{second}", "--max-nodes", "1", "--campaign", "left")
    with subprocess.Popen(arguments, start_new_session=True) as client:
        view.under_test(first)
        for process in (*psutil.Process(client.pid).children(recursive=True), client):
            process.kill()
    (row,) = (row for row in rows("campaigns") if row["campaign"] == "left")
    assert (row["state"], row["running"], row["waiting"]) == ("running", 1, 1)
    assert "`gpuwb attach left`" in row["next_step"]

    user = sit(wb)
    assert "1 campaign not finished: left" in user.text
    user.go("Progress")
    assert "not finished: left" not in user.text
    user.press("Resume…")
    assert "It starts tests on 1 waiting node" in user.text
    assert view.leftovers(second) == []
    user.press("Resume it")
    view.kill_runner(first)
    assert verdicts(user.console.campaigns[0].wait()) == ["interrupted", "pass"]
    assert states(wb)["left"] == "finished"


def test_a_colleagues_campaign_is_cancelled_and_listed_as_that(wb, node, view, sit):
    name = node(gpus=1, faults={0: "hang"})
    theirs = gpuwb.connect().test("mem", nodes=name, detach=True)
    view.under_test(name)
    user = sit(wb)
    user.go("Progress")
    assert user.has("Follow")
    user.press("Cancel…")
    user.press("Stop it")
    user.sees("GPU test Interrupted")
    view.assert_clean(name)
    assert states(wb)[theirs.id] == "cancelled"
    user.go("Results")
    assert "1 result, 1 cancelled" in user.find("Campaign").label


def test_a_cancel_pressed_while_the_api_server_is_away_is_carried_out_on_its_return(wb, sandbox, node, view, sit):
    name = node(gpus=1, faults={0: "hang"})
    user = sit(wb)
    user.start("mem", name)
    view.under_test(name)
    outage = threading.Thread(target=sandbox.restart_api_server, args=[20])
    outage.start()
    try:
        user.sees("The API server does not answer")
        user.find("Cancel the test…").click()
        user.find("Stop it").click()
        user.sees("The campaign is cancelled as soon as it is back")
    finally:
        outage.join()
    (campaign,) = user.console.campaigns
    wait_for(lambda: campaign.done, 240)
    assert verdicts(campaign.wait()) == ["interrupted"]
    assert states(wb)[campaign.id] == "cancelled"
    view.assert_clean(name)
