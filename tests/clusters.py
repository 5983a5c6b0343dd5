"""Looking at a sandbox from outside gpuwb, as kubectl would."""

import os
import secrets
import signal

import gpuwb
from gpuwb.cluster.client.api import Api
from gpuwb.cluster.client.credentials import find_credentials
from gpuwb.workbench.options.frames import rows_of
from tests.waiting import wait_for

_PATHS = {"jobs": "/apis/batch/v1", "leases": "/apis/coordination.k8s.io/v1"}
RBAC = "/apis/rbac.authorization.k8s.io/v1"


def verdicts(result):
    return list(result.table()["verdict"])


def reasons(result):
    return " | ".join(dict.fromkeys(result.table()["reason"]))


def by_gpu(result, *columns):
    return [tuple(row[name] for name in ("gpu", *columns)) for row in rows_of(result.table())]


class View:
    def __init__(self, sandbox, namespace="gpuwb"):
        self.sandbox, self.api, self.namespace = sandbox, sandbox.api, namespace

    def path(self, plural):
        return f"{_PATHS.get(plural, '/api/v1')}/namespaces/{self.namespace}/{plural}"

    def of(self, node, plural):
        """Our objects that concern a node."""
        items = self.api.items(self.path(plural), dict)
        names = [
            (item["metadata"].get("annotations", {}).get("gpuwb/node"), item["metadata"]["name"]) for item in items
        ]
        return [item for item, own in zip(items, names, strict=True) if node in own]

    def events(self, node):
        return [item for item in self.api.items(self.path("events"), dict) if item["source"].get("host") == node]

    def node(self, name):
        return self.api.get(f"/api/v1/nodes/{name}", dict)

    def patch_node(self, name, patch):
        self.api.patch(f"/api/v1/nodes/{name}", patch)

    def labels(self, name):
        return self.node(name)["metadata"]["labels"]

    def running_labels(self, name):
        return sorted(key for key in self.labels(name) if "gpu_health_check" in key)

    def under_test(self, node):
        """Waits until the runner has labelled the node, and gives its process id."""
        wait_for(lambda: self.running_labels(node))
        (pod,) = self.of(node, "pods")
        return self.sandbox.pod_pid(self.namespace, pod["metadata"]["name"])

    def kill_runner(self, node):
        os.kill(self.under_test(node), signal.SIGKILL)
        wait_for(lambda: all(pod["status"]["phase"] == "Failed" for pod in self.of(node, "pods")))

    def leftovers(self, node):
        kinds = [plural for plural in ("leases", "jobs", "pods") if self.of(node, plural)]
        return kinds + self.running_labels(node)

    def assert_clean(self, *nodes):
        # Kubernetes' garbage collector takes a moment over a deleted Job's pod.
        wait_for(lambda: not any(map(self.leftovers, nodes)))

    def kubeconfig_of(self, account, folder, pod=None):
        """With a real token of a service account, bound to a pod if one is given."""
        bound = {"boundObjectRef": {"kind": "Pod", "apiVersion": "v1", "name": pod}} if pod else {}
        path = f"{self.path('serviceaccounts')}/{account}/token"
        token = self.api.send("POST", path, body={"spec": bound}).json()["status"]["token"]
        admin = self.api.credentials.authorization(False).removeprefix("Bearer ")
        kubeconfig = folder / f"{account}.kubeconfig"
        kubeconfig.write_text(self.sandbox.kubeconfig.read_text().replace(admin, token))
        return kubeconfig

    def api_of(self, account, folder, pod=None):
        return Api(find_credentials(kubeconfig=self.kubeconfig_of(account, folder, pod)))

    def workbench_with(self, role, folder):
        """For someone who has one of the installed roles and nothing more."""
        name = f"user-{secrets.token_hex(3)}"
        self.api.create(self.path("serviceaccounts"), {"metadata": {"name": name}})
        subjects = [{"kind": "ServiceAccount", "name": name, "namespace": self.namespace}]
        for kind, path in (
            ("ClusterRole", "clusterrolebindings"),
            ("Role", f"namespaces/{self.namespace}/rolebindings"),
        ):
            binding = {"metadata": {"name": name}, "subjects": subjects, "roleRef": {"kind": kind, "name": role}}
            self.api.create(f"{RBAC}/{path}", binding)
        return gpuwb.connect(kubeconfig=self.kubeconfig_of(name, folder), namespace=self.namespace)
