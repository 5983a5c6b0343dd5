"""Starting one node's test: its Lease, any claims, then its Job."""

import functools
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from gpuwb.campaign.execution.garbage_collection import record_untested
from gpuwb.campaign.execution.turns import Turns
from gpuwb.campaign.planning.placement import ANOTHER_TEST, Allocation, Queued, behind
from gpuwb.campaign.planning.plan import PlanData, Step
from gpuwb.cluster.client.api import ApiError
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.objects import Node
from gpuwb.cluster.dra.claiming import claim_templates, create_template, refusal_of_claims, use_templates
from gpuwb.cluster.jobs import leases
from gpuwb.cluster.jobs.job import (
    GRACE_S,
    MOST_PAYLOAD_BYTES,
    Claimable,
    JobPayload,
    PodSettings,
    hold_shares,
    job_manifest,
)
from gpuwb.cluster.jobs.pod_patch import apply_pod_patch
from gpuwb.cluster.jobs.queries import create_job
from gpuwb.cluster.jobs.quotas import Quotas
from gpuwb.cluster.jobs.site_container import add_site_container
from gpuwb.cluster.jobs.termination import TerminationReason
from gpuwb.cluster.nodes.hami import choose_cards
from gpuwb.cluster.nodes.inventory import GpuNode, describe
from gpuwb.cluster.nodes.node_labels import status_of
from gpuwb.cluster.nodes.routes import choose_route, take_route
from gpuwb.cluster.nodes.topology import rdma_requests
from gpuwb.cluster.results.record_store import has_record
from gpuwb.errors import UsageError
from gpuwb.health.sources.discovery import GpuDiscovery
from gpuwb.model.gpus.flavours import PLACEHOLDER, flavour_for
from gpuwb.model.gpus.selection import Inventory
from gpuwb.model.recipes.consent import unaccepted
from gpuwb.model.recipes.recipe import recipe_from_data
from gpuwb.model.results.records import Gpu, Record
from gpuwb.model.results.verdicts import Verdict

_FIX = "Fix that, and test again."


class Launcher:
    def __init__(self, cluster: Cluster, plan: PlanData, settings: PodSettings | None) -> None:
        self._cluster, self._plan, self._settings = cluster, plan, settings
        self._discovery, self._quotas, self._turns = GpuDiscovery(cluster.api), Quotas(cluster), Turns(cluster)

    def payload(self, step: Step, node: Node | None, inventory: Inventory | None = None) -> JobPayload:
        inventory = inventory or step.inventory
        if self._plan.on_gpus and node and not inventory.known:
            inventory = replace(inventory, known=_described(status_of(node).gpus, inventory))
        specs = self._plan.specs(step, inventory)
        plan = self._plan
        return JobPayload(
            campaign=plan.campaign,
            node=step.node,
            specs=specs,
            dialect=step.dialect,
            marks=plan.on_gpus,
            allocatable=step.allocatable,
        )

    def launch(self, step: Step, node: Node, claim: Allocation) -> JobPayload | Queued | list[Record]:
        """The payload of the Job that now exists; or that it must wait; or, with no Job, the records."""
        inventory = replace(step.inventory, granted=claim.granted, withheld=claim.withheld, is_busy=claim.only_busy)
        if claim.withheld and not claim.gpus:
            # Only a whole node can be numbered from inside.
            inventory = replace(inventory, known=self._known(node, inventory))
        payload = replace(self.payload(step, node, inventory), claimable=self._claimable(step, node, claim))
        if asked := unaccepted(
            (spec.recipe for spec in payload.specs), self._settings.accepted if self._settings else ()
        ):
            raise UsageError(f"the stored plan of campaign {self._plan.campaign} is not carried out: {asked}")
        if (size := len(payload.encode().encode())) > MOST_PAYLOAD_BYTES:
            reason = f"the node's test cases take {size:,} bytes, and a Job carries {MOST_PAYLOAD_BYTES:,} at most"
            return record_untested(
                self._cluster, payload, TerminationReason(Verdict.ERROR, reason, "Run fewer test cases at a time.")
            )
        try:
            job = self.manifest(payload, describe(node), claim)
            start = functools.partial(self._start, payload, job, node, claim)
            outcome = (
                self._turns.take(job, start, lambda: self.refusal_of_claims(node, claim))
                if self._quotas.exist
                else start()
            )
        except ApiError as error:
            if not error.is_final:
                raise
            reason = f"the cluster refused the test: {error}"
            records = record_untested(self._cluster, payload, TerminationReason(Verdict.ERROR, reason, _FIX))
            leases.release(self._cluster, payload)
            return records
        return record_untested(self._cluster, payload, outcome) if isinstance(outcome, TerminationReason) else outcome

    def manifest(self, payload: JobPayload, node: GpuNode | None, claim: Allocation) -> dict[str, Any]:
        """But for its claims, which are named after its Lease."""
        if self._settings is None:
            raise ValueError("a campaign that starts tests needs its pods' settings")
        deadline = self._plan.limits.deadline
        # A little later than a client would stop it, since a client also says why.
        seconds_left = max(0.0, (deadline - datetime.now(UTC)).total_seconds()) + GRACE_S if deadline else None
        flavour = node.flavour if node else flavour_for(None, None, None)
        settings = replace(self._settings, image=self._settings.image.replace(PLACEHOLDER, flavour))
        is_amd = bool(node and node.vendor == "amd" and (claim.resources or claim.gpus))
        rdma = rdma_requests(node.source) if node and any(spec.is_of_fabric for spec in payload.specs) else {}
        job = job_manifest(
            payload, settings, claim.resources | rdma, self._plan.tolerations, seconds_left, is_amd=is_amd
        )
        hold_shares(job["spec"]["template"]["spec"], claim.spare_shares)
        apply_pod_patch(job, settings.patch)
        template = job["spec"]["template"]
        for action in filter(
            None, (recipe_from_data(spec.recipe).container for spec in payload.specs if spec.has_container)
        ):
            add_site_container(template["spec"], action)
        self._quotas.fit(template["spec"], settings.requests, claim.granted or 1)
        if node and node.needs_host_ipc and claim.resources:
            template["spec"]["hostIPC"] = True
        if node and node.is_hami and claim.gpus:
            choose_cards(template, claim.gpus)
        if node and payload.allocatable is not None:
            uuids = [target.gpu.uuid or "" for target in payload.specs[0].inventory.targets]
            take_route(template, settings.route or choose_route(self._cluster.api, node), uuids)
        return job

    def refusal_of_claims(self, node: Node, claim: Allocation) -> str | None:
        return refusal_of_claims(self._cluster, node.dra.api_version, claim.devices) if node.dra else None

    def _start(
        self, payload: JobPayload, job: dict[str, Any], node: Node, claim: Allocation
    ) -> JobPayload | Queued | list[Record]:
        if not leases.acquire(self._cluster, payload):
            return self._taken(payload)
        # Checked under the Lease: another client of this campaign may have run the node and tidied up.
        if has_record(self._cluster, payload.specs[0].run):
            return payload
        if node.dra and claim.devices:
            if (lease := leases.held_lease(self._cluster, payload)) is None:
                return ANOTHER_TEST
            templates = claim_templates(node.dra.api_version, claim.devices, lease)
            for template in templates:
                create_template(self._cluster, template)
            use_templates(job["spec"]["template"]["spec"], templates)
        create_job(self._cluster, job)
        return payload

    def _claimable(self, step: Step, node: Node, claim: Allocation) -> Claimable | None:
        if not (self._plan.on_gpus and node.dra and node.dra.gpus):
            return None
        gpus = claim.gpus if claim.devices and not step.needs_whole_node else node.dra.gpus
        return Claimable(node.dra.api_version, tuple(device.key for gpu in gpus for device in gpu.devices))

    def _taken(self, payload: JobPayload) -> Queued | list[Record]:
        lease = leases.find_lease(self._cluster, payload.node)
        found = behind(lease) if lease else ANOTHER_TEST
        return found if isinstance(found, Queued) else record_untested(self._cluster, payload, found.termination)

    def _known(self, node: Node, inventory: Inventory) -> tuple[Gpu, ...]:
        """The exporter's cards, which are today's; under the identity that a runner gave them, where one has."""
        remembered = {gpu.serial: gpu for gpu in status_of(node).gpus if gpu.serial}
        cards = self._discovery.cards(node.metadata.name)
        merged = (
            replace(card, uuid=seen.uuid, kfd_id=seen.kfd_id) if (seen := remembered.get(card.serial or "")) else card
            for card in cards
        )
        return _described(tuple(merged), inventory)


def _described(gpus: tuple[Gpu, ...], inventory: Inventory) -> tuple[Gpu, ...]:
    return tuple(replace(gpu, vendor=inventory.vendor, model=inventory.model or gpu.model) for gpu in gpus)
