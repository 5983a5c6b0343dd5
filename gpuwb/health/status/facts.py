"""What a status is worked out from."""

from datetime import datetime

from msgspec import Struct

from gpuwb.health.rules.findings import GpuHealth
from gpuwb.model.nodes.failures import OpenFinding, Outcome
from gpuwb.model.nodes.status import NodeTestStatus
from gpuwb.model.results.journal import Entry


class NodeFacts(Struct, frozen=True, kw_only=True, gc=False):
    name: str
    now: datetime
    tests: NodeTestStatus = NodeTestStatus()
    boot_id: str = ""
    pool: str | None = None
    quarantine: Entry | None = None
    # How many devices the device plugin holds back.
    withdrawn: int = 0
    # A lone machine has no quarantine, release or retest.
    is_local: bool = False

    def has_rebooted_since(self, boot_id: str | None) -> bool:
        return bool(boot_id and self.boot_id and boot_id != self.boot_id)


class GpuFacts(Struct, frozen=True, kw_only=True, gc=False):
    health: GpuHealth
    # On whatever node, oldest first.
    failures: tuple[tuple[OpenFinding, Outcome], ...] = ()
    # Of tests in this node.
    warnings: tuple[OpenFinding, ...] = ()
    is_tested: bool = False
    passed_while_unhealthy: bool = False
    # Its last tests, if they ended in an error.
    errors: tuple[OpenFinding, ...] = ()
    # The start of each recent incident, oldest first.
    incidents: tuple[Entry, ...] = ()

    @property
    def open_failures(self) -> list[OpenFinding]:
        return _latest([failure for failure, outcome in self.failures if outcome.is_open])

    @property
    def not_retested(self) -> list[OpenFinding]:
        if not self.failures:
            return []
        return _latest([failure for failure, outcome in self.failures if not (outcome.is_open or outcome.is_retested)])

    @property
    def times_failed(self) -> int:
        """The test cases of one Job count once."""
        return len({failure.run.rpartition("-")[0] or failure.run for failure, _ in self.failures})

    @property
    def has_repeated_incidents(self) -> bool:
        return len(self.incidents) > 1

    @property
    def has_repeated_errors(self) -> bool:
        """One error says nothing of the GPU. After two, its earlier pass is no longer enough."""
        return len(self.errors) > 1


def _latest(failures: list[OpenFinding]) -> list[OpenFinding]:
    """One of each kind, newest first."""
    if not failures:
        return failures
    kinds = {(failure.recipe, failure.lasting): failure for failure in failures}
    return sorted(kinds.values(), key=lambda failure: failure.time, reverse=True)
