"""A campaign's plan in the cluster, from which any machine can attach to it or cancel it."""

import gzip

import msgspec

from gpuwb.campaign.planning.plan import PlanData
from gpuwb.cluster.client import keys
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.results import config_maps
from gpuwb.cluster.results.record_store import PLAN_FORMAT, PLAN_KEY, PLAN_PREFIX, PLANS
from gpuwb.errors import GpuwbError, UsageError, suggestion
from gpuwb.model.names import check_label, check_short_name, is_dns_name
from gpuwb.model.nodes.taints import ANY_KEY
from gpuwb.model.results.packing import UnreadableRecordError, inflate

CANCELLED = "gpuwb/cancelled"
FINISHED = "gpuwb/finished"


def pack_plan(plan: PlanData) -> bytes:
    return gzip.compress(msgspec.json.encode(plan), mtime=0)


def unpack_plan(packed: bytes, campaign: str) -> PlanData:
    try:
        plan = msgspec.convert(inflate(packed, PLAN_FORMAT), PlanData)
        _check(plan, campaign)
    except (UnreadableRecordError, msgspec.ValidationError, UsageError) as error:
        raise GpuwbError(f"the stored plan of campaign {campaign} cannot be used: {error}") from error
    return plan


def store_plan(cluster: Cluster, plan: PlanData) -> None:
    if pack_plan(offer_plan(cluster, plan)) != pack_plan(plan):
        raise UsageError(f"there is a campaign {plan.campaign} already: attach to it, or choose another name")


def offer_plan(cluster: Cluster, plan: PlanData) -> PlanData:
    """Store the plan unless the campaign has one. Returns the one that holds."""
    metadata = {"name": PLAN_PREFIX + plan.campaign, "labels": {keys.KIND: "campaign", keys.CAMPAIGN: plan.campaign}}
    is_new = config_maps.create_immutable(cluster, metadata, PLAN_KEY, pack_plan(plan))
    return plan if is_new else load_plan(cluster, plan.campaign)


def load_plan(cluster: Cluster, campaign: str | None) -> PlanData:
    """With no name, the one campaign that is unfinished."""
    campaign = campaign or _only_unfinished(cluster)
    plan = find_plan(cluster, campaign)
    if plan is None:
        hint = suggestion(campaign, _campaigns(cluster))
        raise UsageError(
            f"namespace {cluster.namespace} of context {cluster.context} has no campaign {campaign}.{hint}"
        )
    return plan


def find_plan(cluster: Cluster, campaign: str) -> PlanData | None:
    stored = config_maps.find(cluster, PLAN_PREFIX + check_short_name("campaign", campaign))
    return unpack_plan(stored.binary_data.get(PLAN_KEY, b""), campaign) if stored else None


def has_traces(cluster: Cluster, campaign: str) -> bool:
    """Whether the cluster holds a plan or a record of a campaign of that name."""
    return bool(config_maps.list_metadata(cluster, f"{keys.CAMPAIGN}={campaign}"))


def annotate_plan(cluster: Cluster, campaign: str, key: str) -> None:
    config_maps.annotate(cluster, PLAN_PREFIX + campaign, key, "true")


def under_way(cluster: Cluster) -> list[str]:
    """The campaigns in which a client may yet start a node."""
    return [name for name, notes in _campaigns(cluster).items() if not {CANCELLED, FINISHED} & notes.keys()]


def _campaigns(cluster: Cluster) -> dict[str, dict[str, str]]:
    """The annotations of each stored plan, by its campaign."""
    plans = (item for item in config_maps.list_metadata(cluster, PLANS) if item.name.startswith(PLAN_PREFIX))
    return {plan.name.removeprefix(PLAN_PREFIX): plan.annotations for plan in plans}


def _only_unfinished(cluster: Cluster) -> str:
    names = [name for name, notes in _campaigns(cluster).items() if FINISHED not in notes]
    if len(names) != 1:
        listed = f"name one of {', '.join(names)}" if names else "`gpuwb history` lists the finished ones"
        raise UsageError(f"{len(names) or 'no'} campaigns are unfinished in namespace {cluster.namespace}: {listed}")
    return names[0]


def _check(plan: PlanData, campaign: str) -> None:
    """Whoever wrote the plan may have had fewer rights than whoever now carries it out."""
    steps_hold = all(step.cases and (is_dns_name(step.node) or not plan.context) for step in plan.steps)
    if plan.campaign != campaign or not steps_hold or len({step.node for step in plan.steps}) < len(plan.steps):
        raise UsageError("it is not a plan that gpuwb wrote")
    if missing := {case.recipe for step in plan.steps for case in step.cases} - plan.recipes.keys():
        raise UsageError(f"it lacks the recipe {missing.pop()!r}")
    for taint in (taint for taint in plan.tolerate if taint.key != ANY_KEY):
        check_label(taint.key, taint.value)
