"""The once-for-each-incident rule: real watchers over a node that exists only here, against a plain account of it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from gpuwb.campaign.execution.base import Execution
from gpuwb.campaign.planning.plan import PlanData
from gpuwb.health.rules.findings import GpuHealth, HealthFinding, NodeHealth, State
from gpuwb.model.nodes.incidents import decode_incidents
from gpuwb.model.results.cases import Backend
from gpuwb.model.results.records import Gpu
from gpuwb.watcher.loop import Ready, Watcher
from gpuwb.watcher.settings import WatchSettings
from tests.model.records import record, row

WELL, NO_XID = None, 0
GPUS, WATCHERS = st.sampled_from([0, 1]), st.sampled_from([0, 1])
FAULTS = st.sampled_from([WELL, WELL, NO_XID, 48, 79])
VERDICTS = st.sampled_from(["pass", "fail", "timeout", "interrupted", "skipped", "error"])


@dataclass
class Card:
    """The oracle. An incident begins when a poll sees a fault that it has not seen since it last saw the card well."""

    fault: int | None = WELL
    is_busy: bool = False
    seen: set = field(default_factory=set)
    incident: int = 0
    tested: list = field(default_factory=list)
    last_test: datetime | None = None
    last_cut_short: datetime | None = None

    def observe(self):
        if self.fault is WELL:
            self.seen = set()
        elif self.fault not in self.seen:
            self.incident += 1
            self.seen |= {self.fault, NO_XID}

    def is_owed_a_test(self, now, cooldown):
        waits = ((self.last_test, cooldown), (self.last_cut_short, timedelta(hours=1)))
        is_waiting = self.is_busy or any(since and now < since + wait for since, wait in waits)
        return bool(self.seen) and self.incident not in self.tested and not is_waiting


@dataclass
class Campaign:
    plan: PlanData
    # By GPU, the incident that it had when the test began.
    incidents: dict
    records: list | None = None


class Following(Execution):
    def __init__(self, campaign):
        super().__init__(campaign.plan, None)
        self.campaign = campaign

    def start(self):
        """The test ends when a rule says so."""

    _execute = start

    def join(self, timeout_s=None):
        return self.campaign.records is not None

    def records(self):
        return self.campaign.records


class NodeWatcher(Watcher):
    def __init__(self, node):
        super().__init__(WatchSettings(cooldown=node.cooldown), Backend.SIM)
        self._node, self.meanwhile = node, lambda: None

    def _now(self):
        return self._node.now

    def _read_health(self):
        self._known, health = self._node.annotation, self._node.health()
        self.meanwhile()
        return [health]

    def _statuses(self, healths):
        return []

    def _remembered(self, node):
        return decode_incidents(self._known)[0]

    def _remember(self, node, change):
        after = change(decode_incidents(self._node.annotation)[0])
        self._node.annotation = msgspec.json.encode(after)
        return after

    def _prepare(self, health, due, choice):
        free = [slot for slot in due if not self._node.cards[int(slot)].is_busy]
        plan = PlanData(campaign="", context="", device=Backend.SIM, on_gpus=True, steps=(), recipes={})
        return Ready(replace(plan, warnings=tuple(free)), free) if free else "busy"

    def _execution(self, campaign, plan):
        if campaign not in self._node.campaigns:
            self._node.begin(plan, [int(slot) for slot in plan.warnings])
        return Following(self._node.campaigns[campaign])

    def _write_entry(self, entry):
        """The journal is not part of the rule."""

    _announce_config_error = _write_entry


class WatchedNode(RuleBasedStateMachine):
    @initialize(minutes=st.sampled_from([0, 30]))
    def boot(self, minutes):
        self.now, self.cooldown = datetime(2030, 1, 1, tzinfo=UTC), timedelta(minutes=minutes)
        self.cards, self.is_silent = [Card(), Card()], False
        self.annotation, self.campaigns, self.violations = b"{}", {}, []
        self.watchers = [NodeWatcher(self), NodeWatcher(self)]

    def health(self):
        self.now += timedelta(seconds=1)
        gpus = []
        for index, card in enumerate(self.cards):
            state, findings = State.UNKNOWN, ()
            if not self.is_silent:
                card.observe()
                state = State.HEALTHY if card.fault is WELL else State.UNHEALTHY
            if state is State.UNHEALTHY:
                findings = (
                    HealthFinding(source="", state=state, text="", xid=card.fault or None, key=str(card.fault)),
                )
            gpus.append(GpuHealth(node="n", gpu=Gpu(index=index), state=state, findings=findings))
        return NodeHealth(node="n", gpus=tuple(gpus), problems=("silent",) * self.is_silent)

    def under_way(self):
        return [campaign for campaign in self.campaigns.values() if campaign.records is None]

    def begin(self, plan, gpus):
        for card in (self.cards[gpu] for gpu in gpus):
            wrongs = {
                "beside another": self.under_way(),
                "of a sound GPU": not card.seen,
                "on a silent source's word": self.is_silent,
                "of a tested incident": card.incident in card.tested,
                "within the cool-down": card.last_test and self.now < card.last_test + self.cooldown,
            }
            self.violations += [f"a test {what}" for what, is_so in wrongs.items() if is_so]
        self.campaigns[plan.campaign] = Campaign(plan, {gpu: self.cards[gpu].incident for gpu in gpus})

    @rule(watcher=WATCHERS)
    def poll(self, watcher):
        self.watchers[watcher].collect()
        poll = self.watchers[watcher].poll()
        assert poll.problems == self.watchers[watcher].lost == {}
        # A test that ended unwatched is taken up at this poll, and settled before the next.
        taken_up = [following.campaign for following in self.watchers[watcher].running.values()]
        begun = [campaign.incidents for campaign in (*self.under_way(), *taken_up)]
        for gpu, card in enumerate(self.cards):
            if card.seen and card.incident not in (*card.tested, *(incidents.get(gpu) for incidents in begun)):
                assert poll.waiting, "an incident is neither tested, in a test, nor said to wait"
        if not (self.is_silent or self.watchers[watcher].running):
            assert not any(card.is_owed_a_test(self.now, self.cooldown) for card in self.cards)

    @rule(faults=st.tuples(FAULTS, FAULTS), watcher=st.none() | WATCHERS)
    def turn(self, faults, watcher):
        for card, fault in zip(self.cards, faults, strict=True):
            card.fault = fault
        if watcher is not None:
            self.poll(watcher)

    @rule(faults=st.tuples(FAULTS, FAULTS), ends=st.booleans())
    def overtake_a_slow_poll(self, faults, ends):
        def meanwhile():
            self.turn(faults, 1)
            if ends and self.under_way():
                self.end_test(("pass", "pass"), 1)

        self.poll(1)
        self.watchers[0].meanwhile = meanwhile
        self.watchers[0].poll()
        self.watchers[0].meanwhile = lambda: None

    @rule(gpu=GPUS, faults=st.lists(FAULTS, min_size=3, max_size=4))
    def wander_slowly(self, gpu, faults):
        for fault in faults:
            self.cards[gpu].fault = fault
            self.poll(0)
            if self.under_way():
                self.end_test(("fail", "fail"), 0)
            self.wait(31)

    @precondition(under_way)
    @rule(verdicts=st.tuples(VERDICTS, VERDICTS), watcher=st.none() | WATCHERS)
    def end_test(self, verdicts, watcher):
        (campaign,) = self.under_way()
        campaign.records = [
            replace(record(*(row(gpu, verdicts[gpu]) for gpu in campaign.incidents)), finished=self.now)
        ]
        for gpu, incident in campaign.incidents.items():
            if verdicts[gpu] in ("pass", "fail", "timeout"):
                self.cards[gpu].tested.append(incident)
                self.cards[gpu].last_test = self.now
            else:
                self.cards[gpu].last_cut_short = self.now
        if watcher is not None:
            self.poll(watcher)

    @rule(is_silent=st.booleans(), busy=st.sets(GPUS, max_size=1))
    def obstruct(self, is_silent, busy):
        self.is_silent = is_silent
        for gpu, card in enumerate(self.cards):
            card.is_busy = gpu in busy

    @rule(watcher=WATCHERS)
    def restart(self, watcher):
        self.watchers[watcher] = NodeWatcher(self)

    @rule(minutes=st.sampled_from([1, 29, 61]))
    def wait(self, minutes):
        self.now += timedelta(minutes=minutes)

    @invariant()
    def no_test_began_that_should_not(self):
        assert self.violations == []

    def teardown(self):
        """Once nothing stands in the way, every incident that lasts has had its one test."""
        if not hasattr(self, "cards"):
            return
        self.obstruct(False, ())
        for _ in range(5):
            self.wait(61)
            self.poll(0)
            if self.under_way():
                self.end_test(("pass", "pass"), None)
        assert self.violations == []
        assert all(card.tested.count(card.incident) == 1 for card in self.cards if card.fault is not WELL)


TestWatchedNode = WatchedNode.TestCase
TestWatchedNode.settings = settings(stateful_step_count=20)
