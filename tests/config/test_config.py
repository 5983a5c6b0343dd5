import itertools
import json
import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import gpuwb
from gpuwb.config.amd import parse_config
from gpuwb.config.choices import Choice
from gpuwb.model.results.cases import Trigger
from tests.configs import config, config_map

TWO_CASES = config(
    everywhere={"MANUAL": [{"Recipe": "mem", "Iterations": 3}, {"StopOnFailure": False, "DeviceIDs": ["1"]}]},
    node1={"AUTO_UNHEALTHY_GPU_WATCH": [{"Recipe": "pcie", "TimeoutSeconds": 90, "DeviceIDs": ["0"]}]},
)
DEFAULT = ("gst_single", 1, True, 600, [])


@pytest.fixture
def cases(tmp_path):
    def read(text, node=None, trigger="manual"):
        path = tmp_path / "config"
        path.write_text(text)
        table = gpuwb.read_config(path, node, trigger).drop(columns="framework")
        return list(table.itertuples(index=False, name=None))

    return read


def test_every_case_applies_and_omitted_fields_take_amds_defaults(cases):
    assert cases(TWO_CASES) == [("mem", 3, True, 600, []), ("gst_single", 1, False, 600, ["1"])]


def test_a_node_block_wins_and_the_automatic_trigger_ignores_device_ids(cases):
    assert cases(TWO_CASES, "node1", "AUTO_UNHEALTHY_GPU_WATCH") == [("pcie", 1, True, 90, [])]


def test_a_node_block_without_the_trigger_falls_back_to_global_and_then_to_the_defaults(cases):
    assert cases(TWO_CASES, "node1") == cases(TWO_CASES)
    assert cases(TWO_CASES, "node1", "pre_start_job_check") == [DEFAULT]
    assert cases(TWO_CASES, "node2", "auto") == [DEFAULT]


_CASE = st.fixed_dictionaries(
    {},
    optional={
        "Recipe": st.sampled_from(["mem", "pcie", ""]),
        "Iterations": st.integers(1, 100_000),
        "StopOnFailure": st.booleans(),
        "TimeoutSeconds": st.integers(1, 9999),
        "DeviceIDs": st.lists(st.sampled_from(["0", "1", "GPU-a"]), unique=True),
    },
)
_TRIGGERS = st.sampled_from(["AUTO_UNHEALTHY_GPU_WATCH", "MANUAL", "PRE_START_JOB_CHECK"])
_BLOCKS = st.dictionaries(
    st.sampled_from(["global", "node1", "001"]), st.dictionaries(_TRIGGERS, st.lists(_CASE, max_size=2)), min_size=1
)


@given(_BLOCKS, st.sampled_from([str, str.lower, str.upper]), st.sampled_from([None, 7]))
def test_the_cases_are_the_nodes_or_else_the_global_ones_or_else_the_default(blocks, respell, iterations):
    text = config(**blocks)
    loaded = parse_config(re.sub(r'"\w+":', lambda key: respell(key[0]), text), "config")
    assert not [warning for warning in loaded.warnings if "applies only to a node" not in warning]
    for node, trigger in itertools.product(["node1", "NODE1", "001", "1"], Trigger):
        name = trigger.value.upper()
        written = blocks.get(node.lower(), {}).get(name) or blocks.get("global", {}).get(name)
        choice = Choice(config=loaded, trigger=trigger, iterations=iterations)
        assert [
            (case.recipe, case.iterations, case.stop_on_failure, case.timeout_s, list(case.device_ids))
            for case in choice.cases(node)
        ] == [
            (
                case.get("Recipe") or "gst_single",
                iterations or case.get("Iterations", 1),
                case.get("StopOnFailure", True),
                case.get("TimeoutSeconds", 600),
                [] if name.startswith("AUTO") else case.get("DeviceIDs", []),
            )
            for case in written or [{}]
        ]
        assert any("the default one is taken" in warning for warning in choice.warnings(node)) == (not written)


@pytest.mark.parametrize("ids", ["[0, 1]", '"0,1"', '"0 1"', '["0, 1"]', '"[0, 1]"'])
def test_numbers_and_lists_are_taken_as_they_are_meant(cases, ids):
    text = config(everywhere={"MANUAL": [{"Iterations": " 2", "TimeoutSeconds": 90.0, "DeviceIDs": "IDS"}]})
    assert cases(text.replace('"IDS"', ids)) == [("gst_single", 2, True, 90, ["0", "1"])]


def test_the_config_is_found_among_other_objects(cases):
    others = [{"kind": "Job"}, config_map('{"GPUConfig": {}}')]
    for held in (config_map(TWO_CASES), config_map(json.loads(TWO_CASES)), json.loads(TWO_CASES)):
        assert cases(yaml.safe_dump_all([*others, held])) == cases(TWO_CASES)


def test_a_named_recipe_takes_its_own_case_in_any_letter_case():
    loaded = parse_config(config(everywhere={"MANUAL": [{"Recipe": "pcie"}, {"Recipe": "MEM", "Iterations": 5}]}), "c")
    assert [case.iterations for case in Choice(recipe="mem", config=loaded).cases("node1")] == [5]


def test_a_field_with_no_value_is_pointed_out(cases, caplog):
    assert cases(TWO_CASES.replace(": 3", ": null"))[0][1] == 1
    assert "TestCases[0]: Iterations has no value" in caplog.text


def test_a_node_named_like_a_number_keeps_its_name_in_yaml(cases):
    text = yaml.safe_dump(json.loads(config(xyz={"MANUAL": [{"Recipe": "mem"}]}))).replace("xyz", "010")
    assert cases(text, "010")[0][0] == "mem"
    assert cases(text, "8") == [DEFAULT]


@pytest.mark.parametrize(
    ("right", "wrong"), [("Iterations", "Iteratons"), ("MANUAL", "MANUEL"), ("TestCases", "TestCase")]
)
def test_a_misspelt_field_is_named_with_the_nearest_right_one(cases, caplog, right, wrong):
    cases(TWO_CASES.replace(right, wrong))
    assert f"'{wrong}' is ignored. Did you mean '{right}'?" in caplog.text


def test_a_misspelt_global_is_pointed_out(cases, caplog):
    cases(TWO_CASES.replace("global", "globel"))
    assert "Did you mean 'global'?" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        (TWO_CASES[:200], "not valid JSON"),
        ("{}", "has no TestConfig"),
        ('{"TestConfg": {}}', "Did you mean 'TestConfig'"),
        (
            TWO_CASES.replace(": 3", ": 0"),
            r"global.TestParameters.MANUAL.TestCases\[0\].Iterations: expected `int` >= 1",
        ),
        (TWO_CASES.replace(": 3", ": 1.5"), "Iterations"),
        (TWO_CASES.replace(": 3", ": true"), "Iterations"),
        (TWO_CASES.replace(": 3", ': 3, "Iterations": 4'), "'Iterations' appears twice"),
        (TWO_CASES.replace(": 3", ': 3, "iterations": 4'), "Iterations is given twice"),
        (TWO_CASES.replace('"Recipe": "mem"', '"Framework": "DCGM"'), "not one of"),
        (yaml.safe_dump_all([config_map(TWO_CASES, "a"), config_map(TWO_CASES, "b")]), r"several .* \(a, b\)"),
        ("kind: Job", "neither a TestConfig nor a ConfigMap"),
        (yaml.safe_dump_all([config_map(TWO_CASES, "a"), json.loads(TWO_CASES)]), "several"),
        (TWO_CASES.replace("node1", "GLOBAL"), "'GLOBAL' appears twice"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_is_refused_by_its_cause(cases, text, cause):
    with pytest.raises(gpuwb.UsageError, match=cause):
        cases(text)


def test_agfhc_loads_and_is_refused_only_when_run(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(config(everywhere={"MANUAL": [{"Framework": "agfhc"}]}))
    assert gpuwb.read_config(path)[["framework", "recipe"]].values.tolist() == [["AGFHC", "all_lvl1"]]
    with pytest.raises(gpuwb.UsageError, match="AGFHC, which is closed"):
        gpuwb.local().plan(config=path, device="sim")


def test_every_whole_config_that_amd_publishes_loads_with_nothing_unknown(samples, caplog):
    files = [path for path in (samples / "amd").iterdir() if '"TestConfig"' in path.read_text()]
    assert len(files) >= 12
    for path in files:
        assert len(gpuwb.read_config(path)) == 1, path
    assert "unknown field" not in caplog.text
    per_node = samples / "amd" / "configmap-auto-global-and-node-v1.2.yaml"
    assert [gpuwb.read_config(per_node, node, "auto")["recipe"][0] for node in ("node1", "node2")] == [
        "mem",
        "gst_single",
    ]
