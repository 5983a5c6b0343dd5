"""Watching a lone machine. Incidents are remembered in a file beside the history."""

import fcntl
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from gpuwb.campaign.execution.base import Execution, Replay
from gpuwb.campaign.execution.local import LocalExecution
from gpuwb.campaign.planning.plan import PlanData
from gpuwb.campaign.planning.planner import Request, plan_local
from gpuwb.campaign.planning.stored import unpack_plan
from gpuwb.config.choices import Choice
from gpuwb.errors import UsageError
from gpuwb.files.writing import replace_file
from gpuwb.health.rules.findings import NodeHealth
from gpuwb.health.sources.machine import read_machine
from gpuwb.health.status.node import NodeStatus
from gpuwb.health.symptoms import UNNAMED, slot_of, target_of
from gpuwb.history.database import HistoryError
from gpuwb.history.store import History
from gpuwb.lifecycle.machine import machine_status
from gpuwb.model.nodes.incidents import Incidents
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.journal import Entry
from gpuwb.runner.engine.run import list_gpus
from gpuwb.watcher.loop import Ready, Watcher
from gpuwb.watcher.settings import WatchSettings

_AFTER_PASS = "It can still be given work. The driver goes on reporting the old error until the GPU is reset."


class MachineWatcher(Watcher):
    def __init__(self, history: History, settings: WatchSettings) -> None:
        super().__init__(settings, settings.device or Backend.CUDA)
        list_gpus(self.device)
        history.check()
        self._history, self._path = history, history.path.with_name(f"incidents-{self.device}.json")
        # Held for the watcher's life: a local test ends with its process, so no other could resume it.
        self._lock = self._path.with_suffix(".lock").open("w")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            self._lock.close()
            raise UsageError("another watcher is watching this machine") from error
        # The lock makes these the only copy that changes, so the disk may fall behind them for a while.
        self._incidents = self._saved = self._load()
        self._unsaved_entries: list[Entry] = []
        self._problem: str | None = None

    @property
    def storage_problem(self) -> str | None:
        return self._problem

    def close(self) -> None:
        super().close()
        self._lock.close()

    def _statuses(self, healths: Sequence[NodeHealth]) -> list[NodeStatus]:
        return [machine_status(health, self._history, self._warn) for health in healths]

    def _load(self) -> Incidents:
        try:
            return self._readable(self._path.read_bytes(), str(self._path))
        except FileNotFoundError:
            return {}
        except OSError as error:
            self._warn(f"cannot read {self._path}, so an unhealthy GPU may be tested once more: {error.strerror}")
            return {}

    def _save(self) -> None:
        self._problem = None
        try:
            if self._incidents != self._saved:
                replace_file(self._path, msgspec.json.encode(self._incidents))
                self._saved = self._incidents
            if self._unsaved_entries:
                self._history.add_entries(self._unsaved_entries)
                self._unsaved_entries = []
        except OSError as error:
            self._problem = f"cannot write {self._path}: {error.strerror}. Tests go on; a restart may repeat one."
        except HistoryError as error:
            self._problem = f"{error} Tests go on."

    def _read_health(self) -> list[NodeHealth]:
        self._save()
        return [read_machine(self.device)]

    def _remembered(self, node: str) -> Incidents:
        return self._incidents

    def _remember(self, node: str, change: Callable[[Incidents], Incidents]) -> Incidents:
        self._incidents = change(self._incidents)
        self._save()
        return self._incidents

    def _prepare(self, health: NodeHealth, due: Incidents, choice: Choice) -> Ready | str:
        used = {slot_of(gpu.gpu): gpu.workload for gpu in health.gpus if gpu.workload}
        free = [slot for slot in due if slot not in used and not (slot == UNNAMED and used)]
        if not free:
            return "; ".join(f"GPU {slot} is in use: {', '.join(workload)}" for slot, workload in used.items())
        targets = () if UNNAMED in free else tuple(target_of(due[slot].symptom, _AFTER_PASS) for slot in free)
        plan = plan_local(Request(campaign="", choice=choice, device=self.device))
        (step,) = plan.steps
        if step.needs_whole_node and used:
            return "the recipe needs the whole machine idle"
        return Ready(replace(plan, steps=(replace(step, inventory=replace(step.inventory, targets=targets)),)), free)

    def _execution(self, campaign: str, plan: PlanData | None) -> Execution | None:
        if packed := self._history.plan(campaign):
            return Replay(unpack_plan(packed, campaign), self._history)
        return LocalExecution(plan, self._history) if plan else None

    def _write_entry(self, entry: Entry) -> None:
        self._unsaved_entries.append(entry)
        self._save()

    def _announce_config_error(self, message: str) -> None:
        """There is no cluster to tell, and the warning has been given."""
