"""Simulated records in bulk. One real `sim` run supplies the evidence; each copy is scaled, and judged afresh."""

import os
import random
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from unittest.mock import patch

import msgspec
from msgspec.structs import replace

from gpuwb.campaign.planning.plan import PlanData, Step
from gpuwb.campaign.planning.stored import pack_plan
from gpuwb.errors import GpuwbError
from gpuwb.history.store import History
from gpuwb.model.gpus.selection import Inventory
from gpuwb.model.gpus.simulated import SIMULATED_GPUS_VARIABLE, Fault, SimulatedGpu, simulated_gpu
from gpuwb.model.judging.steps import judge_again
from gpuwb.model.names import run_id
from gpuwb.model.recipes.recipe import Recipe, load_recipe, settle_timeout
from gpuwb.model.recipes.run_spec import RunSpec
from gpuwb.model.results.cases import Backend, Case, Trigger
from gpuwb.model.results.events import Dialect, TestEvent, reason_for, summarise
from gpuwb.model.results.records import ActionResult, Gpu, GpuResult, Origin, Record
from gpuwb.runner.engine.run import run_test

# A run on a card with one of these gives no evidence to copy, or takes until its timeout.
UNCOPIED = frozenset({Fault.HANG, Fault.CRASH, Fault.LOST})

_RUN_TO_RUN = 0.004


class RecordFactory:
    """`kinds` are the models and faults that cards may have. The recipes cannot copy between GPUs."""

    def __init__(self, recipes: Sequence[str], kinds: Iterable[tuple[str, Fault | None]], seed: int = 0) -> None:
        self._recipes = {name: load_recipe(name) for name in recipes}
        self._random = random.Random(seed)
        self.kinds = list(dict.fromkeys(kinds))
        cards = [simulated_gpu("template", index, model, fault) for index, (model, fault) in enumerate(self.kinds)]
        actions = {action.name: action for recipe in self._recipes.values() for action in recipe.actions}
        whole = Recipe(name="templates", actions=tuple(actions.values()))
        case = settle_timeout(Case(recipe=whole.name, stop_on_failure=False), whole, Backend.SIM)
        with patch.dict(os.environ, {SIMULATED_GPUS_VARIABLE: msgspec.json.encode(cards).decode()}):
            ran = run_test(
                RunSpec(run="templates", node="template", case=case, recipe=whole.to_data(), device=Backend.SIM)
            )
        if unfinished := next(
            (row for row in ran.gpus if not (row.verdict.is_failure or row.verdict.is_success)), None
        ):
            raise GpuwbError(f"the simulated run from which records are copied did not finish: {unfinished.reason}")
        self._versions = ran.versions
        self._results = dict(zip(self.kinds, ran.gpus, strict=True))

    def record(
        self,
        campaign: str,
        node: str,
        recipe: str,
        finished: datetime,
        cards: Sequence[tuple[SimulatedGpu, float]],
        trigger: Trigger = Trigger.MANUAL,
    ) -> Record:
        """Each card comes with its pace, as a share of its template's."""
        ran = self._recipes[recipe]
        record = Record(
            run=run_id(campaign, node, 1),
            campaign=campaign,
            node=node,
            trigger=trigger,
            case=Case(recipe=recipe),
            device=Backend.SIM,
            simulated=True,
            origin=Origin.RUNNER,
            started=finished - timedelta(seconds=ran.least_seconds(Backend.CUDA)),
            finished=finished,
            gpus=tuple(self._copy(card, pace, ran.action_names) for card, pace in cards),
            recipe=ran.to_data(),
            versions=self._versions,
        )
        return judge_again(record)

    def _copy(self, card: SimulatedGpu, pace: float, names: Sequence[str]) -> GpuResult:
        template = self._results[str(card.gpu.model), card.fault]
        gpu: Gpu = replace(
            card.gpu,
            memory_bytes=template.gpu.memory_bytes,
            power_limit_w=card.gpu.power_limit_w or template.gpu.power_limit_w,
            default_power_limit_w=template.gpu.default_power_limit_w,
            driver=card.gpu.driver or template.gpu.driver,
        )
        actions = (action for action in template.actions if action.action in names)
        scaled = (_scaled(action, pace * self._random.gauss(1, _RUN_TO_RUN)) for action in actions)
        return replace(template, gpu=gpu, actions=tuple(scaled))


def _scaled(action: ActionResult, pace: float) -> ActionResult:
    if action.evidence is None:
        return action
    values = {
        name: round(value * pace, 2) if "_rate" in name else value for name, value in action.evidence.values.items()
    }
    return replace(action, evidence=replace(action.evidence, values=values))


def event_of(record: Record) -> TestEvent:
    dialect = Dialect.AMD if record.gpus[0].gpu.vendor == "amd" else Dialect.GPUWB
    named = {"trigger": record.trigger.value, "recipe": record.case.recipe}
    named |= {f"gpu.id.{row.gpu.index}": str(row.gpu.kfd_id or row.gpu.uuid) for row in record.gpus}
    ours = {"gpuwb/run": record.run, "gpuwb/campaign": record.campaign or "", "gpuwb/device": record.device.value}
    return TestEvent(
        uid=f"simulated-{record.run}",
        time=record.finished,
        node=record.node,
        source=dialect.component,
        reason=reason_for(record.verdict),
        message=summarise(record, dialect)[0],
        labels={dialect.label_prefix + key: value for key, value in named.items()} | ours,
    )


def store_campaign(history: History, records: Sequence[Record], context: str | None = "simulated") -> None:
    """The records of one campaign, with a plan, so that it can be opened as a finished one can."""
    first = records[0]
    steps = tuple(
        Step(
            node=item.node, cases=(item.case,), inventory=Inventory(count=len(item.gpus), model=item.gpus[0].gpu.model)
        )
        for item in records
    )
    plan = PlanData(
        campaign=str(first.campaign),
        context=context,
        device=first.device,
        on_gpus=True,
        trigger=first.trigger,
        steps=steps,
        recipes={first.case.recipe: first.recipe},
    )
    history.add(records)
    history.add_plan(plan.campaign, pack_plan(plan))
