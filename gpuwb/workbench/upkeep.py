"""The part of a workbench that checks its set-up, and takes it down."""

from collections.abc import Sequence

import pandas as pd

from gpuwb.errors import UsageError
from gpuwb.files.fields import split_names
from gpuwb.model.results.checkups import Checkup
from gpuwb.workbench.admin.cluster_checkup import ClusterCheckup
from gpuwb.workbench.admin.host_checkup import check_host, check_kind
from gpuwb.workbench.admin.uninstalling import UNINSTALL_COLUMNS, Uninstaller
from gpuwb.workbench.options.connection import Connection
from gpuwb.workbench.options.frames import frame


class Upkeep:
    _connection: Connection

    def doctor(self, *, kind: bool = False, tolerate: str | Sequence[str] = ()) -> pd.DataFrame:
        """A row for each check of the cluster, or of this machine, with the command that fixes what is wrong.

        `kind` also checks that this machine can pass GPUs into a kind cluster. `tolerate` is as in `plan`.
        """
        if self._connection.remote is None:
            found = [*check_host(), *(check_kind() if kind else ())]
        elif kind:
            raise UsageError("kind concerns this machine: use gpuwb.local().doctor(kind=True)")
        else:
            taints = split_names([tolerate] if isinstance(tolerate, str) else tolerate)
            found = list(ClusterCheckup(self._connection, taints).run())
        return frame((item._asdict() for item in found), Checkup._fields)

    def uninstall(self, *, volumes: bool = False, dry_run: bool = False) -> pd.DataFrame:
        """Save the records, stop the tests, and remove every object and mark of ours. Returns what went and stayed.

        The volumes of the watcher and of schedules hold histories of their own, and stay unless `volumes` is set.
        """
        return frame(Uninstaller(self._connection.cluster, volumes=volumes, dry_run=dry_run).run(), UNINSTALL_COLUMNS)
