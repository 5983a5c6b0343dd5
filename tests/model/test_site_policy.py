"""A site's policy in a recipe: `extends`, `expect`, and the limits that follow."""

from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

import gpuwb
from gpuwb.model.gpus.selection import Inventory
from gpuwb.model.gpus.simulated import SIMULATED_GPUS_VARIABLE, Fault, simulated_gpu
from gpuwb.runner.engine.run import run_test
from tests.in_process import called
from tests.run_specs import H100, spec_for, verdicts


def written(text):
    Path("site.yaml").write_text(f"name: site\n{text}")
    return "site.yaml"


def test_an_extension_inherits_the_actions_and_shows_its_limits_by_model():
    site = written(f"""extends: acceptance
actions: [{{kind: memory, seconds: 10}}, {{kind: memory, name: again, seconds: 5}}]
limits: [{{measurement: bf16_rate, model: {H100}, fail_below: 600, source: the contract}}]
""")
    ours, parent = gpuwb.recipes(site).iloc[0], gpuwb.recipes("acceptance").iloc[0]
    assert (ours["actions"], ours["seconds"]) == ([*parent["actions"], "again"], parent["seconds"] - 75)
    limits = gpuwb.recipe_limits(site).query("measurement == 'bf16_rate'").set_index("model")
    assert (limits["fail_below"][H100], limits["source"][H100]) == (600, "the contract")
    assert "peak" in limits["source"]["NVIDIA L4"]
    assert "the contract" in called("recipes", site)[0]
    assert "bf16_rate" not in set(gpuwb.recipe_limits("mem")["measurement"])


@pytest.mark.parametrize(
    ("expect", "found", "words"),
    [
        ("driver: simulated, power_limit_w: 700, gpus: 2", "pass pass", ""),
        ("driver: 580.10", "fail fail", "The driver is simulated, and the recipe expects 580.10"),
        ("power_limit_w: 70", "fail fail", "is 700 W, and the recipe expects 70 W"),
        ("power_limit_w: 700.5", "fail fail", "is 700 W, and the recipe expects 700.5 W"),
        ("ecc: true", "pass fail", "ECC mode is off, and the recipe expects on"),
        ("vbios: 96.00.74", "error error", "VBIOS could not be read"),
        ("gpus: 3", "pass warn fail", "3 GPUs are expected and the machine has 2"),
        ("gpus: 1", "fail fail", "is 2, and the recipe expects 1"),
    ],
)
def test_a_mismatch_fails_and_names_both_values(simulate, expect, found, words):
    simulate(None, Fault.ECC_OFF if words else None)
    table = gpuwb.local().test(written(f"extends: mem\nexpect: {{{expect}}}"), device="sim").wait().table()
    assert (list(table["verdict"]), words in " ".join(table["reason"])) == (found.split(), True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("extends: acceptanse", "Did you mean"),
        ("extends: mem\nexpect: {driver: }", "driver has no value"),
        ("extends: mem\nexpect: {driver: ''}", "driver"),
        ("actions: [{kind: container, image: x, command: python check.py, seconds: 1}]", "a list of words"),
        ("extends: rvs\nactions: [{kind: memory, seconds: 1}]", "must be the last"),
        ("actions: [{kind: container, command: [x], seconds: 1}]", "needs an image"),
    ],
)
def test_a_bad_policy_is_refused(text, words):
    with pytest.raises(gpuwb.UsageError, match=words):
        gpuwb.recipes(written(text))


def test_a_flag_cannot_lower_the_number_of_gpus_that_a_recipe_expects(simulate):
    simulate(None, None)
    result = gpuwb.local().test(written("extends: mem\nexpect: {gpus: 3}"), device="sim", expect_gpus=2).wait()
    assert list(result.table()["verdict"]) == ["pass", "pass", "fail"]


def test_a_recipes_container_is_shown_with_its_line_breaks():
    site = written('actions: [{kind: container, image: x, command: [sh, -c, "a #\\nb"], seconds: 1}]')
    assert 'Runs the image x with the command ["sh", "-c", "a #\\nb"]' in called("recipes", site)[0]


@pytest.mark.parametrize(("expected", "failed"), [(2, 0), (3, 1), (1, 4)])
def test_a_divided_node_is_held_to_its_number_of_cards_and_not_of_slices(monkeypatch, expected, failed):
    slices = [simulated_gpu("node", index, H100) for index in range(4)]
    slices = [replace(one, gpu=replace(one.gpu, pci=slices[at // 2].gpu.pci)) for at, one in enumerate(slices)]
    monkeypatch.setenv(SIMULATED_GPUS_VARIABLE, msgspec.json.encode(slices).decode())
    site = written(f"extends: mem\nexpect: {{gpus: {expected}}}")
    found = verdicts(run_test(spec_for(site, inventory=Inventory(count=4, divided=True))).gpus)
    assert (found.count("fail"), set(found) <= {"pass", "fail"}) == (failed, True)
