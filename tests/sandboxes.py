"""Lends one sandbox to file after file, since a control plane takes longer to start than many files take to run."""

import contextlib
import threading

import psutil

from gpuwb.cluster.client.api import ApiError, Resource
from gpuwb.errors import GpuwbError
from gpuwb.sandbox.control import Sandbox

_AGGREGATED = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
# The API server renews its own.
_OWN_LEASES = "/apis/coordination.k8s.io/v1/namespaces/kube-system/"


class Sandboxes:
    """All that a file made is deleted. If that does not leave the sandbox as it began, the next file gets a new one."""

    def __init__(self, new_folder):
        self._new_folder, self._sandbox, self._kind = new_folder, None, None

    @contextlib.contextmanager
    def lent(self, kind):
        if self._sandbox is None or kind != self._kind:
            self.close()
            self._sandbox, self._kind = Sandbox.start([], folder=self._new_folder()), kind
            self._resources, self._programs = _resources(self._sandbox.api), self._control_plane()
            self._at_first = self._objects()
        threads = set(threading.enumerate())
        yield self._sandbox
        try:
            is_as_new = self._control_plane() == self._programs and self._empty() and _have_ended_watching(threads)
        except GpuwbError:
            is_as_new = False
        if not is_as_new:
            self.close()

    def close(self):
        if self._sandbox:
            self._sandbox.stop()
        self._sandbox = None

    def _control_plane(self):
        """After a restart of the API server, the controllers may be backing off."""
        processes = psutil.Process(self._sandbox._supervisor).children(recursive=True)
        return {process.pid for process in processes if _is_named(process, "kube-")}

    def _objects(self):
        return {
            path: one | {"metadata": meta | {"resourceVersion": None, "managedFields": None}}
            for resource in self._resources
            for one in self._sandbox.api.items(resource.path(), dict)
            if (meta := one["metadata"])
            if not (path := resource.path(meta.get("namespace"), meta["name"])).startswith(_OWN_LEASES)
        }

    def _empty(self):
        # Deletions make controllers write, if only Events.
        for _ in range(4):
            objects = self._objects()
            if not self._at_first.items() <= objects.items():
                return False
            if not (made := objects.keys() - self._at_first.keys()):
                return True
            self._delete(made)
        return False

    def _delete(self, paths):
        api = self._sandbox.api
        for events in {path.rpartition("/")[0] for path in paths if "/events/" in path}:
            api.send("DELETE", events)
        for path in sorted(path for path in paths if "/events/" not in path):
            collection, _, name = path.rpartition("/")
            if collection == "/api/v1/nodes":
                with contextlib.suppress(GpuwbError):
                    self._sandbox.remove_node(name)
            api.delete(path, grace_s=0)
        for path in paths:
            collection, _, name = path.rpartition("/")
            if collection == "/api/v1/namespaces":
                # Its controller would wait for five seconds, and find it empty.
                with contextlib.suppress(ApiError):
                    api.send("PUT", f"{path}/finalize", body={"metadata": {"name": name}, "spec": {}})


def _resources(api):
    groups = [
        group for root in ("/api", "/apis") for group in api.send("GET", root, accept=_AGGREGATED).json()["items"]
    ]
    return [
        Resource(f"{name}/{version['version']}".lstrip("/"), resource["resource"])
        for group in groups
        # It is another view of the core group's Events.
        if (name := group["metadata"].get("name", "")) != "events.k8s.io"
        for version in group["versions"]
        for resource in version["resources"]
        if {"list", "delete"} <= set(resource["verbs"])
    ]


def _is_named(process, start):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name().startswith(start)
    return False


def _have_ended_watching(earlier):
    """A campaign or a watcher that a test left running would act on the next file's nodes."""
    watches = [thread for thread in set(threading.enumerate()) - earlier if thread.name.startswith("watch ")]
    for thread in watches:
        thread.join(1 / len(watches))
    return not any(thread.is_alive() for thread in watches)
