"""Labels and Events from a pod that someone else wrote. It may have no rights, so each is written only if allowed."""

import contextlib
import logging
import os
from collections.abc import Iterator

from gpuwb.cluster.client.api import Api, ApiError
from gpuwb.cluster.client.connection import Cluster
from gpuwb.cluster.client.credentials import in_pod, pod_credentials
from gpuwb.cluster.nodes import node_labels
from gpuwb.cluster.nodes.queries import get_node
from gpuwb.cluster.results.events import announce
from gpuwb.errors import ClusterError, UsageError
from gpuwb.model.recipes.run_spec import RunSpec
from gpuwb.model.results.events import Dialect
from gpuwb.model.results.records import Gpu, Record
from gpuwb.runner.engine.run import preflight

_log = logging.getLogger(__name__)


class Guest:
    """It never sets a node's verdict: a tenant's word marks no node."""

    def __init__(self) -> None:
        name, namespace = os.environ.get("POD_NAME", ""), os.environ.get("POD_NAMESPACE", "")
        self._pod = {"kind": "Pod", "name": name, "uid": os.environ.get("POD_UID", "")}
        is_known = name and namespace and in_pod()
        self._cluster = Cluster(Api(pod_credentials(), patience_s=0), namespace) if is_known else None

    @contextlib.contextmanager
    def labelling(self, spec: RunSpec) -> Iterator[None]:
        """The node has the running label for the length of the block."""
        with contextlib.ExitStack() as undoing:
            if self._cluster and os.environ.get("NODE_NAME"):
                with self._if_allowed("label the node"):
                    self._label(self._cluster.api, spec, undoing)
            yield

    def announce(self, record: Record, config_error: str | None = None) -> None:
        if self._cluster:
            with self._if_allowed("write an Event"):
                dialect = _dialect([result.gpu for result in record.gpus])
                announce(self._cluster, record, dialect, self._pod, config_error)

    def _label(self, api: Api, spec: RunSpec, undoing: contextlib.ExitStack) -> None:
        try:
            gpus = list(preflight(spec).reachable.values())
        except UsageError:
            return
        indexes = [gpu.index for gpu in gpus if gpu.index is not None]
        labels = node_labels.running_labels(_dialect(gpus), spec.case.recipe, indexes)
        try:
            node = get_node(api, spec.node)
        except ApiError as error:
            if error.status != 403:
                raise
            # The role of AMD's runner may patch a node, and not read it.
            node_labels.patch_labels(api, spec.node, dict.fromkeys(labels, "running"))
            undoing.enter_context(self._if_allowed("unlabel the node"))
            undoing.callback(node_labels.patch_labels, api, spec.node, dict.fromkeys(labels))
            return
        # A node remembers the labels of one test, and those of another are not ours to replace.
        if not node_labels.has_running_marks(node):
            node_labels.set_running(api, spec.node, spec.run, labels)
            undoing.enter_context(self._if_allowed("unlabel the node"))
            undoing.callback(node_labels.clear_running, api, spec.node, spec.run)

    @contextlib.contextmanager
    def _if_allowed(self, what: str) -> Iterator[None]:
        try:
            yield
        except ApiError as error:
            _log.log(logging.INFO if error.status == 403 else logging.WARNING, "cannot %s: %s", what, error)
        except ClusterError as error:
            # A network policy may drop the packets, and a workload should wait for that only once.
            self._cluster = None
            _log.warning("cannot %s: %s", what, error)


def _dialect(gpus: list[Gpu]) -> Dialect:
    return Dialect.AMD if any(gpu.vendor == "amd" for gpu in gpus) else Dialect.GPUWB
