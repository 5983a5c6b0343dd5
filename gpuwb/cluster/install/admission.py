"""Admission policies that confine a runner to its own node, which RBAC cannot express."""

from collections.abc import Sequence
from typing import Any

from gpuwb.cluster.client import keys

_API_VERSION = "admissionregistration.k8s.io/v1"
# RBAC keeps a runner from writing these elsewhere, so the policy need not run for every kubelet's Lease.
_ONLY_IN_NAMESPACE = ("leases", "pods", "configmaps")
# The node that the runner's token is bound to, as a list of one; empty for an unbound token.
_OWN_NODE = "request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])"
_OUR_LABEL = " || ".join([*(f"k.startsWith('{stem}')" for stem in keys.RUNNING_STEMS), f"k == '{keys.VERDICT}'"])


def _only_changes(field: str, ours: str) -> str:
    new, old = (f"{name}.metadata.?{field}.orValue({{}})" for name in ("object", "oldObject"))
    return f"{new}.all(k, {ours} || (k in {old} && {old}[k] == {new}[k])) && {old}.all(k, {ours} || k in {new})"


_NODE_RULES = {
    "a runner may change only its own node": f"{_OWN_NODE} == [object.metadata.name]",
    "a runner may change only gpuwb's test labels": _only_changes("labels", _OUR_LABEL),
    "a runner may change only gpuwb's annotation": _only_changes("annotations", f"k == '{keys.STATE}'"),
    "a runner may change nothing else on a node": (
        "object.spec == oldObject.spec && object.metadata.?finalizers == oldObject.metadata.?finalizers"
        " && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences"
    ),
}
_OTHERS = f"status.?conditions.orValue([]).filter(c, c.type != '{keys.FAILURE_CONDITION}')"
_STATUS_RULES = {
    "a runner may change only its own node": f"{_OWN_NODE} == [object.metadata.name]",
    # The status subresource takes labels and annotations too.
    f"a runner may change only the condition {keys.FAILURE_CONDITION} in a node's status": " && ".join(
        [
            f"object.{_OTHERS} == oldObject.{_OTHERS}",
            *(
                f"dyn({one}.status).all(k, k == 'conditions' || dyn({one}.status)[?k] == dyn({other}.status)[?k])"
                for one, other in (("object", "oldObject"), ("oldObject", "object"))
            ),
            *(
                f"object.metadata.?{field} == oldObject.metadata.?{field}"
                for field in ("labels", "annotations", "finalizers", "ownerReferences")
            ),
        ]
    ),
}
_LEASE_RULES = {
    "a runner may hold only its own node's Lease": (
        f"{_OWN_NODE} == [(request.operation == 'DELETE' ? oldObject : object).metadata.name]"
    ),
}
_POD_RULES = {
    "a runner may delete only its own pod": (
        "request.userInfo.?extra[?'authentication.kubernetes.io/pod-name'].orValue([]) == [oldObject.metadata.name]"
    ),
}
_RECORD_RULES = {
    "a runner may write only records of its own node": (
        f"{_OWN_NODE} == [object.metadata.?annotations[?'{keys.NODE}'].orValue('')]"
        f" && object.metadata.?labels[?'{keys.KIND}'].orValue('') == 'record'"
        " && object.metadata.name.startsWith('record-')"
    ),
}
_KIND = "object.involvedObject.?kind.orValue('')"
_FROM_OWN_NODE = f"{_OWN_NODE} == [object.?source.?host.orValue('')]"
_LABELLED_SO = (
    "['gpuwb/hostname', 'testrunner.amd.com/hostname'].all(k, size(object.source.host) > 63"
    " || object.metadata.?labels[?k].orValue(object.source.host) == object.source.host)"
)
_EVENT_RULES = {
    "a runner may write only Events of its own node": f"{_FROM_OWN_NODE} && {_KIND} == 'Pod' && {_LABELLED_SO}",
}
_NODE_EVENT_RULES = {
    "a runner may write only Events of its own node's failures": (
        f"{_FROM_OWN_NODE} && {_LABELLED_SO} && request.namespace == '{keys.NODE_EVENTS_NAMESPACE}'"
        f" && {_KIND} == 'Node' && {_OWN_NODE} == [object.involvedObject.?name.orValue('')]"
        f" && object.?reason.orValue('').startsWith('{keys.FAILURE_CONDITION}')"
    ),
}


def policy_manifests(namespace: str) -> list[dict[str, Any]]:
    of_test = f"request.namespace == '{namespace}' && {_KIND} != 'Node'"
    return [
        *_policy(namespace, "", "nodes", _NODE_RULES),
        *_policy(namespace, "coordination.k8s.io", "leases", _LEASE_RULES),
        *_policy(namespace, "", "pods", _POD_RULES, operations=["DELETE"]),
        *_policy(namespace, "", "configmaps", _RECORD_RULES),
        *_policy(namespace, "", "events", _EVENT_RULES, when=of_test),
        *_policy(namespace, "", "events", _NODE_EVENT_RULES, when=f"!({of_test})", subject="node-events"),
        *_policy(namespace, "", "nodes/status", _STATUS_RULES, subject="nodes-status"),
    ]


def _policy(
    namespace: str,
    group: str,
    resource: str,
    rules: dict[str, str],
    *,
    when: str = "",
    subject: str = "",
    operations: Sequence[str] = ("CREATE", "UPDATE", "DELETE"),
) -> list[dict[str, Any]]:
    name = f"{keys.RUNNER_ACCOUNT}-{subject or resource}.{namespace}"
    is_runner = f"request.userInfo.username == 'system:serviceaccount:{namespace}:{keys.RUNNER_ACCOUNT}'"
    rule = {"apiGroups": [group], "apiVersions": ["v1"], "operations": list(operations), "resources": [resource]}
    matched: dict[str, Any] = {"resourceRules": [rule]}
    if resource in _ONLY_IN_NAMESPACE:
        matched["namespaceSelector"] = {"matchLabels": {"kubernetes.io/metadata.name": namespace}}
    policy = {
        "failurePolicy": "Fail",
        "matchConstraints": matched,
        "matchConditions": [
            {"name": "runner", "expression": is_runner},
            *([{"name": "subject", "expression": when}] if when else []),
        ],
        "validations": [
            {"expression": expression, "message": message, "reason": "Forbidden"}
            for message, expression in rules.items()
        ],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    return [
        {"apiVersion": _API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}
        for kind, spec in (("ValidatingAdmissionPolicy", policy), ("ValidatingAdmissionPolicyBinding", binding))
    ]
