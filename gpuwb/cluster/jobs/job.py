"""The Job that tests one node."""

import copy
import re
from typing import Any

import msgspec
from msgspec import Struct, field

from gpuwb.cluster.client import keys
from gpuwb.cluster.client.annotations import report_ignored
from gpuwb.cluster.client.objects import Job, Lease
from gpuwb.cluster.nodes.routes import mount_host_path
from gpuwb.errors import UsageError
from gpuwb.model.fabric.isolation import MOST_ROUNDS
from gpuwb.model.gpus.routes import Route
from gpuwb.model.names import digest, is_dns_name, run_id, shorten
from gpuwb.model.nodes.taints import Taint
from gpuwb.model.recipes.actions import Kind, has_kind
from gpuwb.model.recipes.run_spec import RunSpec
from gpuwb.model.results.events import Dialect

TESTS = f"{keys.KIND}=test"
JOB_NAME_LABEL = "batch.kubernetes.io/job-name"
PAYLOAD_VARIABLE = "GPUWB_ASSIGNMENT"
PAYLOAD = "gpuwb/assignment"
LOG_FOLDER = "/var/log/gpuwb"
GRACE_S = 5
# Records, and the Jobs whose logs may hold one, stay at least this long.
RETENTION_S = 7 * 24 * 3600
# How long a runner keeps trying to deliver its record.
DELIVERY_S = 15 * 60
# For pulling an image of some gigabytes.
START_S = 20 * 60
# Linux starts no program with a variable of 128 KiB. This also leaves room for a checkpoint in the Lease's 256 KiB.
MOST_PAYLOAD_BYTES = 120_000
# A payload states the lowest format that can carry it, so that an older image runs whatever it is able to.
PAYLOAD_FORMAT = 3
_KINDS_OF_FORMAT_1 = {"gemm", "memory", "bandwidth", "pcie", "peer", "power"}
_LIMITS_SINCE_FORMAT_2 = {"power_limit", "nvlinks_up", "ecc_off"}
REBUILD_IMAGE = "Build the node image from the client's version of gpuwb, under a new tag, and name it with --image."
# A service mesh's proxy would only stand between the runner and the API server, and keep its pod running.
NO_MESH = {"sidecar.istio.io/inject": "false", "linkerd.io/inject": "disabled"}


class Claimable(Struct, frozen=True):
    """The devices that a tenant could claim through DRA during the test, which must then stop."""

    api_version: str
    devices: tuple[str, ...]


class JobPayload(Struct, frozen=True, kw_only=True):
    """All that one Job does: its node's test cases, in order."""

    campaign: str
    node: str
    specs: tuple[RunSpec, ...] = field(name="orders")
    dialect: Dialect
    # Whether the results change the node's verdict: only a real GPU's do, or the sandbox's.
    marks: bool
    # Set when the pod reaches withdrawn GPUs. It must stop once the node has more than this allocatable.
    allocatable: int | None = None
    claimable: Claimable | None = None

    @property
    def job(self) -> str:
        return job_name(self.campaign, self.node)

    @property
    def labels(self) -> dict[str, str]:
        return {keys.KIND: "test", keys.CAMPAIGN: self.campaign, keys.NODE: shorten(self.node)}

    def encode(self) -> str:
        needed = 3 if self.claimable else max(map(_format_for, self.specs), default=1)
        data = {"format": needed, **msgspec.to_builtins(self)}
        if not self.claimable:
            del data["claimable"]
        if data["format"] > 1:
            # The first release ignores `format`. Without this key it refuses the payload, and asks for a new image.
            data["runs"] = data.pop("orders")
        # The kubelet would expand $(NAME) in a variable's value.
        return msgspec.json.encode(data).decode().replace("$", r"\u0024")


def decode_payload(text: str) -> JobPayload:
    """Raises UsageError. A payload that states no format has format 1."""
    try:
        data = msgspec.json.decode(text, type=dict[str, Any])
        if (stated := msgspec.convert(data.get("format", 1), int)) > PAYLOAD_FORMAT:
            raise UsageError(f"it has format {stated}, and this gpuwb reads up to {PAYLOAD_FORMAT}, so it is too old")
        return msgspec.convert(data | {"orders": data.get("runs")} if stated > 1 else data, JobPayload)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise UsageError(str(error)[:200]) from error


def _format_for(spec: RunSpec) -> int:
    kinds = {action["kind"] for action in spec.recipe.get("actions", ())}
    limits = {limit["measurement"] for limit in spec.recipe.get("limits", ())}
    is_old = kinds <= _KINDS_OF_FORMAT_1 and not (limits & _LIMITS_SINCE_FORMAT_2 or "expect" in spec.recipe)
    return 1 if is_old else 2


class PodSettings(Struct, frozen=True, kw_only=True):
    """What the administrator chooses about a test's pod. It is never read back from the cluster."""

    image: str
    pull_secrets: tuple[str, ...] = ()
    runtime_class: str | None = None
    # To withdrawn GPUs; by default it follows from the node.
    route: Route | None = None
    # A folder of the node's in which the runner's copy of each record outlives the pod.
    log_host_path: str | None = None
    # Of CPU and memory.
    requests: dict[str, str] = {}
    # As `read_pod_patch` has checked it.
    patch: dict[str, Any] = {}
    # The codes of the site's containers that this client may start.
    accepted: tuple[str, ...] = ()


def job_name(campaign: str, node: str) -> str:
    readable = re.sub(r"[^a-z0-9]+", "-", node)[:14].strip("-")
    return f"gpuwb-{readable}-{campaign}-{digest(node)}"


def payload_on(stored: Job | Lease) -> JobPayload | None:
    """None if it has none, or has one that is not wholly its own. Either is reported."""
    if PAYLOAD not in stored.metadata.annotations:
        report_ignored(stored, PAYLOAD, "it is missing")
        return None
    try:
        payload = decode_payload(stored.metadata.annotations[PAYLOAD])
    except UsageError as error:
        report_ignored(stored, PAYLOAD, str(error))
        return None
    if _is_own(payload, stored):
        return payload
    report_ignored(stored, PAYLOAD, "it is not this test's")
    return None


def _is_own(payload: JobPayload, stored: Job | Lease) -> bool:
    campaign, node, name = payload.campaign, payload.node, stored.metadata.name
    if isinstance(stored, Lease):
        is_named = (name, stored.spec.holder_identity) == (node, payload.job)
    else:
        is_named = name == payload.job
    return (
        is_named
        and is_dns_name(node)
        and stored.metadata.labels.get(keys.CAMPAIGN) == campaign
        and bool(payload.specs)
        and all(
            (spec.node, spec.run) == (node, run_id(campaign, node, number))
            for number, spec in enumerate(payload.specs, 1)
        )
    )


def job_manifest(
    payload: JobPayload,
    settings: PodSettings,
    resources: dict[str, int],
    tolerations: tuple[Taint, ...],
    seconds_left: float | None = None,
    *,
    is_amd: bool = False,
) -> dict[str, Any]:
    # Time that a GPU spends waiting for its peers does not count against its own timeout.
    waiting_s = 60 + 10 * (payload.specs[0].inventory.count or 1)
    testing_s = sum(((spec.case.timeout_s or 0) + waiting_s) * _repeats(spec) for spec in payload.specs)
    deadline_s = min(START_S + testing_s + DELIVERY_S, seconds_left or 2**31 - 1)
    pin = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [payload.node]}]}
    # AMD's plugin passes /dev/kfd with the host's owner and group, which only root is sure to match.
    # The same goes for a folder of the host's.
    as_root = is_amd or bool(settings.log_host_path)
    pod: dict[str, Any] = {
        "restartPolicy": "Never",
        "serviceAccountName": keys.RUNNER_ACCOUNT,
        "priorityClassName": keys.PRIORITY_CLASS,
        "terminationGracePeriodSeconds": GRACE_S,
        "enableServiceLinks": False,
        # Not nodeName, which would skip the scheduler; and by field, for which no autoscaler buys a node.
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [pin]}}},
        "tolerations": [_toleration(taint) for taint in dict.fromkeys(tolerations)],
        "runtimeClassName": settings.runtime_class,
        "imagePullSecrets": [{"name": name} for name in settings.pull_secrets],
        "securityContext": {
            "runAsUser": 0 if as_root else keys.USER_ID,
            "runAsNonRoot": not as_root,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [_container(payload, settings.image, resources)],
        "volumes": [],
    }
    if any(has_kind(spec.recipe, Kind.COLLECTIVE, Kind.FABRIC, Kind.CONTAINER) for spec in payload.specs):
        # NCCL needs more shared memory than a container's 64 MiB.
        pod["volumes"].append({"name": "shm", "emptyDir": {"medium": "Memory"}})
        pod["containers"][0]["volumeMounts"].append({"name": "shm", "mountPath": "/dev/shm"})
    if settings.log_host_path:
        mount_host_path(pod, settings.log_host_path, LOG_FOLDER, "DirectoryOrCreate")
    else:
        pod["volumes"].append({"name": "logs", "emptyDir": {}})
        pod["containers"][0]["volumeMounts"].append({"name": "logs", "mountPath": LOG_FOLDER})
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {
            "name": payload.job,
            "labels": payload.labels,
            "annotations": {keys.NODE: payload.node, PAYLOAD: payload.encode()},
        },
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": max(1, int(deadline_s)),
            "ttlSecondsAfterFinished": RETENTION_S,
            "template": {
                "metadata": {
                    "labels": payload.labels,
                    "annotations": {keys.NODE: payload.node, **NO_MESH},
                },
                "spec": pod,
            },
        },
    }


def _repeats(spec: RunSpec) -> int:
    """In a fabric test the timeout is of one rail, and each round may take a few in turn."""
    return 4 * MOST_ROUNDS if spec.is_of_fabric else spec.case.iterations


def hold_shares(pod: dict[str, Any], count: int) -> None:
    """Where a container may have only one share of a GPU, an idle sidecar keeps each other share from tenants."""
    if not count:
        return
    test = pod["containers"][0]
    idle = {name: copy.deepcopy(test[name]) for name in ("image", "resources", "securityContext")}
    # As a container's first process, a bare `sleep` would ignore SIGTERM and hold its share for the whole grace period.
    idle |= {"command": ["sh", "-c", "trap 'exit 0' TERM; sleep infinity & wait"], "restartPolicy": "Always"}
    pod["initContainers"] = [{**idle, "name": f"share-{number}"} for number in range(count)]


def _container(payload: JobPayload, image: str, resources: dict[str, int]) -> dict[str, Any]:
    fields = {"POD_NAME": "metadata.name", "POD_NAMESPACE": "metadata.namespace", "POD_UID": "metadata.uid"}
    return {
        "name": keys.CONTAINER,
        "image": image,
        "command": ["gpuwb", "check"],
        "env": [
            *({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()),
            {"name": PAYLOAD_VARIABLE, "value": payload.encode()},
        ],
        "resources": {"limits": {name: str(count) for name, count in resources.items()}},
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [],
    }


def _toleration(taint: Taint) -> dict[str, str]:
    match = {"operator": "Exists"} if taint.value is None else {"operator": "Equal", "value": taint.value}
    return {"key": taint.key, **match, "effect": taint.effect or ""}
