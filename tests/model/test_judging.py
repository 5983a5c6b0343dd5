"""What never passes, what never fails, and who is blamed."""

import itertools
import math
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gpuwb.model.judging.steps import conclude, judge_again, judge_step
from gpuwb.model.recipes.actions import Action, Kind, Precision
from gpuwb.model.recipes.limits import SiteLimit, figures_of
from gpuwb.model.recipes.recipe import Recipe, load_recipe
from gpuwb.model.results.cases import Case
from gpuwb.model.results.records import ActionResult, Cause, Counters, Evidence, Gpu, Link, PeerCopy, Sample, StopReason
from gpuwb.model.results.telemetry import summarise
from gpuwb.model.results.verdicts import Verdict
from gpuwb.runner.engine.collector import ResultCollector
from gpuwb.runner.engine.run import run_test
from tests.run_specs import H100, measured, spec_for, verdicts

GEMM = Action(kind=Kind.GEMM, precision=Precision.FP16, seconds=20)
MEMORY, PCIE, PEER, POWER = (Action(kind=kind, seconds=20) for kind in (Kind.MEMORY, Kind.PCIE, Kind.PEER, Kind.POWER))
V100 = "Tesla V100-SXM2-32GB"
SOUND = Evidence(rounds=48, values={"fp16_rate": 650}, digest="a", digest_key="key")


def judge(action, *evidence, model=H100, limits=(), **identity):
    identity = {"model": model, "power_limit_w": figures_of(model).get("power_w")} | identity
    gpus = [Gpu(**{"uuid": f"GPU-{index}", "index": index} | identity) for index in range(len(evidence))]
    results = [ActionResult(action=action.name, iteration=1, verdict=Verdict.PASS, evidence=one) for one in evidence]
    return judge_step(action, list(zip(gpus, results, strict=True)), limits)


def having(**values):
    return replace(SOUND, values=SOUND.values | values)


def counted(before, after):
    return replace(SOUND, before=Counters(**before), after=Counters(**after))


def linked(generation, width, max_generation, gb_s):
    link = Link(generation=generation, width=width, max_generation=max_generation, max_width=16)
    return Evidence(rounds=3, link=link, values={"host_to_device_rate": gb_s, "device_to_host_rate": gb_s})


@pytest.mark.parametrize(
    ("action", "evidence", "verdict", "words"),
    [
        (GEMM, None, "error", "reported no measurements"),
        (GEMM, replace(SOUND, rounds=0), "error", "no round finished"),
        (GEMM, replace(SOUND, values={}), "error", "no rate"),
        (GEMM, having(fp16_rate=math.nan), "error", "no rate"),
        (GEMM, having(fp16_rate=100), "fail", "100 TFLOPS, below the limit of 346"),
        (GEMM, having(fp16_rate=500), "warn", "500 TFLOPS, below the limit of 544"),
        (GEMM, counted({"uncorrectable_errors": 7}, {"uncorrectable_errors": 7}), "fail", "7 uncorrectable ECC errors"),
        (GEMM, counted({"ecc_off": True}, {"ecc_off": True}), "warn", "ECC is off"),
        (GEMM, counted({}, {"recovery_action": 2}), "fail", "asks for a reboot"),
        (GEMM, counted({"sram_threshold_exceeded": True}, {}), "fail", "SRAM"),
        (GEMM, counted({}, {"xids": (154,), "recovery_action": 0}), "warn", "no recovery action"),
        (GEMM, counted({}, {"xids": (154,)}), "fail", "XID 154"),
        (
            GEMM,
            counted({"nvlinks_up": 18}, {"nvlinks_up": 16, "nvlinks_down": (3, 7)}),
            "fail",
            "NVLinks 3, 7 are down",
        ),
        (GEMM, replace(counted({}, {"nvlinks_up": 0}), node_gpus=8), "fail", "0 of 18 NVLinks are up"),
        (
            GEMM,
            counted(
                {"throttle_ticks": {"all": 2**32 - 50, "vr_thm": 7}}, {"throttle_ticks": {"all": 50, "vr_thm": 47}}
            ),
            "warn",
            "slowdown is 40%",
        ),
        (GEMM, having(fp16_rate_first=700, fp16_rate_last=400), "warn", "at the end against the start"),
        (MEMORY, having(memory_rate=2000, memory_covered=94, memory_free=99), "error", "only 94.0% of free memory"),
        (MEMORY, having(memory_rate=2000, memory_covered=97, memory_free=9), "error", "only 9.0% of its memory"),
        (MEMORY, having(memory_rate=2000), "error", "covered is unknown"),
        (POWER, SOUND, "error", "power draw could not be read"),
        (POWER, having(power=350), "warn", "50%"),
        (
            PCIE,
            linked(3, 8, 5, 6.5),
            "warn",
            "has 8 lanes, below the limit of 16 lanes; under load its PCIe generation",
        ),
        (PCIE, linked(5, 16, 5, 6.5), "warn", "6.5 GB/s"),
        (PEER, Evidence(rounds=3), "error", "no rate"),
        (GEMM, counted({"uncorrectable_errors": 4}, {"uncorrectable_errors": 5}), "fail", "grew by 1"),
        (GEMM, counted({"remap_failed": True}, {"remap_failed": True}), "fail", "remap has failed"),
        (GEMM, counted({}, {"repair_pending": True}), "warn", "reset the GPU"),
        (GEMM, counted({"pcie_replays": 5}, {"pcie_replays": 500}), "warn", "495/min"),
        (GEMM, counted({"nvlink_errors": 0}, {"nvlink_errors": 3}), "warn", "links to other GPUs"),
        (GEMM, counted({"uncorrectable_errors": 0}, {}), "warn", "only one end"),
        (GEMM, having(fp16_rate_first=700, fp16_rate_last=0), "warn", "at the end against the start"),
        (GEMM, counted({}, {"xids": (119,)}), "fail", "XID 119"),
        (GEMM, counted({}, {"xids": (13,)}), "warn", "XID 13"),
        (GEMM, Evidence(stop_reason=StopReason.CRASH, after=Counters(lost="gone")), "fail", "lost"),
    ],
)
def test_these_never_pass_and_say_why_and_what_next(action, evidence, verdict, words):
    [result] = judge(action, evidence)
    assert result.verdict == verdict
    assert result.reason.startswith(f"{action.name}: ")
    assert words in result.reason + result.next_step
    assert result.next_step
    assert (result.cause is not None) == (verdict == "fail")


CAPPED = summarise([Sample(second, 70, 700, 1400, ("power_cap",)) for second in range(20)])
UNLINKED = counted({}, {"nvlinks_up": 0, "nvlinks_down": tuple(range(18))})
BEHIND_A_SWITCH = replace(
    linked(5, 16, 5, 13.5), link=replace(linked(5, 16, 5, 13.5).link, uplink_generation=4, uplink_width=8)
)
LIFETIME = {"corrected_errors": 10**7, "retired_pages": 12, "remapped_rows": 3}


@pytest.mark.parametrize(
    ("action", "model", "evidence"),
    [
        pytest.param(GEMM, H100, replace(SOUND, link=Link(generation=1, max_generation=5)), id="Gen1 when idle"),
        pytest.param(PCIE, "Tesla T4", linked(3, 8, 3, 6.2), id="x8 on a T4"),
        pytest.param(PCIE, "NVIDIA A10G", linked(4, 8, 4, 13), id="x8 on an A10G"),
        pytest.param(PCIE, H100, linked(4, 16, 4, 25), id="a Gen5 card in a Gen4 slot"),
        pytest.param(PCIE, H100, BEHIND_A_SWITCH, id="AWS p5's narrow uplink"),
        pytest.param(GEMM, "NVIDIA H100 PCIe", replace(UNLINKED, node_gpus=4), id="an unbridged PCIe card"),
        pytest.param(GEMM, H100, replace(UNLINKED, node_gpus=1), id="one GPU of a baseboard in a virtual machine"),
        pytest.param(GEMM, V100, replace(counted({}, {"nvlinks_up": 4}), node_gpus=4), id="half of a cube mesh"),
        pytest.param(POWER, H100, having(**CAPPED), id="power capping"),
        pytest.param(GEMM, H100, counted({}, {"unread": {"all": "Not Supported"}}), id="no ECC or remap data"),
        pytest.param(GEMM, H100, counted(LIFETIME, LIFETIME), id="old errors"),
        pytest.param(GEMM, H100, counted(LIFETIME, dict.fromkeys(LIFETIME, 0)), id="counters that were reset"),
    ],
)
def test_these_are_no_alarm(action, model, evidence):
    [result] = judge(action, evidence, model=model)
    assert (result.reason, result.verdict) == ("", "pass")


@pytest.mark.parametrize("xid", [46, 54, 62, 74, 110, 119, 120, 136, 143, 151, 155, 158, 167, 169, 171, 172])
def test_an_xid_that_makes_a_gpu_unhealthy_fails_its_test(xid):
    assert verdicts(judge(GEMM, counted({}, {"xids": (xid,)}))) == ["fail"]


def test_a_slice_is_not_judged_by_its_cards_links():
    assert verdicts(judge(GEMM, replace(UNLINKED, node_gpus=56), uuid="MIG-0", power_limit_w=None)) == ["pass"]


@pytest.mark.parametrize(
    ("model", "vendor", "up", "expected"),
    [
        ("AMD Instinct MI300X", "amd", [0, *[6] * 7], "fail" + " pass" * 7),
        ("AMD Instinct MI300X", "amd", [6, 6, *[7] * 6], "fail fail" + " pass" * 6),
        (H100, "nvidia", [12, 12, 0, 12], "pass pass fail pass"),
        (H100, "nvidia", [16, 17, 17, *[18] * 5], "fail fail fail" + " pass" * 5),
    ],
)
def test_with_no_switch_the_gpu_that_the_dead_links_share_fails_alone(model, vendor, up, expected):
    ends = [{"nvlinks_up": count, "nvlinks_down": (0,) * (count < max(7, *up))} for count in up]
    cards = [replace(counted({}, end), node_gpus=len(up)) for end in ends]
    results = judge(GEMM, *cards, model=model, vendor=vendor)
    assert verdicts(results) == expected.split()
    assert ("nvidia" in "".join(result.next_step for result in results)) == (vendor == "nvidia")


def test_lifting_the_limit_on_nvlinks_lets_a_virtual_machine_without_them_pass():
    matrix = peer_matrix(2, lambda _: 25, direct=lambda _: False)
    cards = [replace(row, after=UNLINKED.after, node_gpus=2) for row in matrix]
    lifted = [SiteLimit(measurement=name) for name in ("nvlinks_up", "peer_rate")]
    assert (verdicts(judge(PEER, *cards)), verdicts(judge(PEER, *cards, limits=lifted))) == (["fail"] * 2, ["pass"] * 2)


def test_a_bridged_card_with_fewer_links_than_its_like_warns():
    cards = [replace(counted({}, {"nvlinks_up": up}), node_gpus=3) for up in (12, 8, 0)]
    assert verdicts(judge(GEMM, *cards, model="NVIDIA H100 NVL")) == ["pass", "warn", "pass"]


@pytest.mark.parametrize(
    ("rate", "limits", "verdict"),
    [
        (650, [], "warn"),
        (170, [], "fail"),
        (170, [SiteLimit(measurement="power_limit", warn_below=200)], "pass"),
        (170, [SiteLimit(measurement="power_limit", warn_below=300)], "fail"),
        (170, [SiteLimit(measurement="power_limit", warn_above=700)], "fail"),
        (40, [SiteLimit(measurement="power_limit", warn_below=200)], "fail"),
    ],
)
def test_a_power_cap_excuses_only_what_the_recipe_declares_and_the_cap_explains(rate, limits, verdict):
    [result] = judge(GEMM, having(fp16_rate=rate), power_limit_w=200, limits=limits)
    assert result.verdict == verdict
    assert ("power cap of 200 W" in result.reason) == (rate != 40 and verdict != "pass")


def test_a_slow_majority_is_held_against_the_fastest():
    results = judge(GEMM, *(having(fp16_rate=rate) for rate in (650, 170, 170, 170)), model="NVIDIA Z900")
    assert verdicts(results) == ["pass", "fail", "fail", "fail"]


def test_a_warning_does_not_turn_an_action_that_never_ran_into_a_success():
    [result] = judge(PEER, Evidence(stop_reason=StopReason.UNSUPPORTED, after=Counters(repair_pending=True)))
    assert conclude(Gpu(), [result]).verdict == "skipped"


@pytest.mark.parametrize(
    ("uuid", "model", "verdict"),
    [("GPU-0", H100, "error"), ("MIG-0", H100, "not_applicable"), ("GPU-0", "GRID A100-10C", "not_applicable")],
)
def test_the_power_test_lapses_only_where_there_is_no_limit_to_read(uuid, model, verdict):
    gpu, evidence = Gpu(uuid=uuid, vendor="nvidia", model=model), Evidence(stop_reason=StopReason.UNSUPPORTED)
    unjudged = ActionResult(action="power", iteration=1, verdict=Verdict.PASS, evidence=evidence)
    assert verdicts(judge_step(POWER, [(gpu, unjudged)], ())) == [verdict]


def test_a_link_that_is_slow_in_either_direction_is_behind_like_gpus():
    sound = linked(5, 16, 5, 52)
    for name in sound.values:
        assert verdicts(judge(PCIE, sound, replace(sound, values=sound.values | {name: 20}))) == ["pass", "warn"]


def test_a_recalled_figure_only_warns():
    [result] = judge(GEMM, having(fp16_rate=1), model="NVIDIA A10G")
    assert result.verdict == "warn"
    assert "recalled" in measured(result, "fp16_rate").limit.source


def test_speed_warns_only_well_behind_like_gpus():
    results = judge(GEMM, *(having(fp16_rate=rate) for rate in (650, 650, 655, 598, 500)))
    assert verdicts(results) == ["pass", "pass", "pass", "pass", "warn"]


def test_a_site_limit_replaces_or_lifts_the_built_in_one_and_the_models_own_comes_first():
    strict, lifted = SiteLimit(measurement="fp16_rate", fail_below=700), SiteLimit(measurement="fp16_rate")
    assert verdicts(judge(GEMM, SOUND, limits=[strict])) == ["fail"]
    assert verdicts(judge(GEMM, having(fp16_rate=1), limits=[lifted])) == ["pass"]
    assert verdicts(judge(GEMM, SOUND, limits=[strict, replace(lifted, model="nvidia-h100-80gb")])) == ["pass"]
    assert verdicts(judge(GEMM, SOUND, limits=[strict, replace(lifted, model="Tesla T4")])) == ["fail"]


def test_the_identical_wrong_answer_on_all_like_gpus_is_our_error():
    wrong = replace(SOUND, wrong=3, wrong_digest="same")
    assert verdicts(judge(GEMM, wrong, wrong, wrong)) == ["error"] * 3
    assert verdicts(judge(GEMM, wrong, wrong, Evidence(stop_reason=StopReason.HANG))) == ["error", "error", "timeout"]
    assert verdicts(judge(GEMM, wrong, wrong, SOUND)) == ["fail", "fail", "pass"]
    assert verdicts(judge(GEMM, wrong, replace(wrong, wrong_digest="other"))) == ["fail"] * 2
    assert verdicts(judge(GEMM, wrong)) == ["fail"]


def test_random_products_are_compared_among_like_gpus():
    odd = replace(SOUND, digest="b")
    assert verdicts(judge(GEMM, SOUND, odd, SOUND)) == ["pass", "fail", "pass"]
    assert verdicts(judge(GEMM, SOUND, odd)) == ["error"] * 2
    assert verdicts(judge(GEMM, SOUND, odd, SOUND, odd, SOUND)) == ["pass", "error", "pass", "error", "pass"]
    seeded = [replace(SOUND, digests=tuple(digests)) for digests in ("xy", "xyz", "xqz", "x")]
    assert verdicts(judge(GEMM, *seeded)) == ["pass", "pass", "fail", "pass"]
    # Only the first got as far as the faulty one, whose word against it counts for nothing.
    seeded = [replace(SOUND, digests=tuple(digests)) for digests in ("xy", "x", "qr")]
    assert verdicts(judge(GEMM, *seeded)) == ["pass", "pass", "fail"]
    assert verdicts(judge(GEMM, SOUND, replace(SOUND, digest=""))) == ["pass", "error"]
    assert verdicts(judge(GEMM, SOUND, replace(odd, digest_key="another library"))) == ["pass"] * 2


def peer_matrix(count, rate=lambda pair: 370, wrong=lambda pair: 0, direct=lambda pair: True):
    def cell(pair, other):
        found = {"direct": direct(pair), "gb_s": rate(pair), "wrong_words": int(wrong(pair))}
        return PeerCopy(uuid=f"GPU-{other}", index=other, **found)

    rows = [[cell({one, other}, other) for other in range(count) if other != one] for one in range(count)]
    return [Evidence(rounds=9, peers=tuple(row)) for row in rows]


@pytest.mark.parametrize(
    ("model", "matrix", "expected"),
    [
        (H100, peer_matrix(4, wrong=lambda pair: 2 in pair), "pass pass fail pass"),
        (H100, peer_matrix(5, wrong=lambda pair: bool(pair & {0, 2})), "fail pass fail pass pass"),
        (H100, peer_matrix(4, wrong=lambda pair: pair == {1, 3}), "pass fail pass fail"),
        (H100, peer_matrix(3, wrong=lambda pair: True), "error error error"),
        (H100, peer_matrix(4, rate=lambda pair: 90 if 1 in pair else 370), "pass warn pass pass"),
        ("NVIDIA A100-SXM4-80GB", peer_matrix(4, rate=lambda pair: 90), "pass pass pass pass"),
        ("NVIDIA A100-SXM4-80GB", peer_matrix(4, rate=lambda pair: 20), "warn warn warn warn"),
        ("NVIDIA A100-SXM4-80GB", peer_matrix(8, rate=lambda pair: 90), "warn " * 8),
        (H100, peer_matrix(8, rate=lambda pair: 255 if 1 in pair else 370), "pass warn " + "pass " * 6),
        (H100, peer_matrix(4, direct=lambda pair: 3 not in pair), "pass pass pass fail"),
        *[(model, peer_matrix(4, lambda _: 25, direct=lambda _: False), "fail " * 4) for model in ("B200", V100)],
        (
            V100,
            peer_matrix(
                8, lambda _: 45, direct=lambda pair: len({one // 4 for one in pair}) == 1 or max(pair) - min(pair) == 4
            ),
            "pass " * 8,
        ),
        ("NVIDIA H100 NVL", peer_matrix(4, lambda _: 25, direct=lambda _: False), "pass " * 4),
        ("NVIDIA L4", peer_matrix(4, rate=lambda pair: 5 if 1 in pair else 20), "pass warn pass pass"),
        ("NVIDIA A100 80GB PCIe", peer_matrix(4, rate=lambda pair: 20), "pass pass pass pass"),
        (
            "NVIDIA H100 NVL",
            peer_matrix(4, lambda pair: 260 if pair in ({0, 1}, {2, 3}) else 40),
            "pass pass pass pass",
        ),
    ],
)
def test_bad_pairs_are_laid_on_the_gpu_that_they_share(model, matrix, expected):
    assert verdicts(judge(PEER, *matrix, model=model)) == expected.split()


def test_a_peer_fault_is_no_failure_while_it_could_be_the_other_ends():
    first_row = peer_matrix(3, wrong=lambda pair: 1 in pair)[0]
    assert verdicts(judge(PEER, first_row)) == ["error"]
    assert verdicts(judge(PEER, peer_matrix(4, wrong=lambda pair: bool(pair & {1, 2}))[0])) == ["error"]
    assert verdicts(judge(PEER, Evidence(stop_reason=StopReason.UNCORRECTABLE_ERROR))) == ["error"]


def test_a_gpus_row_gives_the_cause_that_stands_longest():
    results = [judge(GEMM, evidence)[0] for evidence in (having(fp16_rate=1), replace(SOUND, wrong=1), SOUND)]
    for shuffled in itertools.permutations(results):
        assert conclude(Gpu(), shuffled).cause is Cause.WRONG_ANSWER


def test_a_stored_run_is_judged_again_from_its_evidence(simulate):
    simulate(None, "stuck-bit", "slow")
    record = run_test(spec_for("quick"))
    assert verdicts(record.gpus) == ["pass", "fail", "warn"]
    assert judge_again(record) == record
    thinned = [replace(row, actions=tuple(replace(one, evidence=None) for one in row.actions)) for row in record.gpus]
    assert verdicts(judge_again(replace(record, gpus=tuple(thinned))).gpus) == ["pass", "fail", "warn"]
    lifted = (SiteLimit(measurement="rate_against_like_gpus", warn_below=50), SiteLimit(measurement="fp16_rate"))
    lenient = replace(load_recipe("quick"), limits=lifted)
    assert verdicts(judge_again(record, lenient).gpus) == ["pass", "fail", "pass"]


def test_a_failure_in_doubt_holds_back_no_other_failure(monkeypatch):
    gpus = {place: Gpu(uuid=f"GPU-{place}", model=model) for place, model in enumerate([H100] * 3 + ["Tesla T4"])}
    collector = ResultCollector(Recipe(name="trial", actions=(GEMM,)), Case(iterations=9), gpus)
    wrong, now = replace(SOUND, wrong=1, wrong_digest="its own"), 0
    monkeypatch.setattr("gpuwb.runner.engine.collector.time", SimpleNamespace(monotonic=lambda: now))
    collector.add(0, 1, GEMM, wrong)
    collector.add(1, 1, GEMM, Evidence(after=Counters(lost="gone")))
    collector.add(3, 1, GEMM, wrong)
    assert (collector.failures(15), collector.failures()) == ({1, 3}, {0, 1, 3})

    # A wrong answer ends an action early, so a faulty GPU runs ahead and fails again and again.
    now = 16
    collector.add(0, 2, GEMM, wrong)
    assert collector.failures(15) == {0, 1, 3}
