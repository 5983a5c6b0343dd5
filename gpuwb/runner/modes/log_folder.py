"""The folder where a check keeps its records. It may be shared with AMD's runner, whose files are left alone."""

import contextlib
import logging
import os
import time
from datetime import UTC
from pathlib import Path

from gpuwb.cluster.jobs.pre_start import LOG_FOLDER_VARIABLE
from gpuwb.cluster.nodes.device_config import AMD_LOG_FOLDER
from gpuwb.files.places import pod_path
from gpuwb.files.writing import replace_file
from gpuwb.model.names import shorten
from gpuwb.model.results.packing import pack
from gpuwb.model.results.records import Record

_log = logging.getLogger(__name__)

MAX_AGE_S = 30 * 24 * 3600
MAX_BYTES = 256 << 20
OUR_ENDING = "_gpuwb.json.gz"
LATCH_START = "latch_"


def find_log_folder() -> Path | None:
    if named := os.environ.get(LOG_FOLDER_VARIABLE):
        return Path(named)
    return pod_path(AMD_LOG_FOLDER) if "TEST_TRIGGER" in os.environ and pod_path(AMD_LOG_FOLDER).is_dir() else None


def write_whole(path: Path, record: Record) -> None:
    """A reader finds all of it or none, whenever the writer is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, pack(record))


def keep_record(folder: Path, record: Record) -> None:
    """Named as AMD names its logs, but for the ending."""
    stamp = f"{record.started.astimezone(UTC):%Y-%m-%dT%H-%M-%S.%fZ}"
    path = folder / f"{stamp}_{record.trigger.value.upper()}_{shorten(record.case.recipe)}{OUR_ENDING}"
    try:
        write_whole(path, record)
    except OSError as error:
        _log.warning("cannot keep the record in %s: %s", folder, error.strerror)
    _prune(folder, sparing=path)


def _prune(folder: Path, sparing: Path) -> None:
    files = []
    # Another check may be pruning too, and some files may be another user's.
    for path in (*folder.glob(f"*{OUR_ENDING}"), *folder.glob(f".*{OUR_ENDING}.draft")):
        with contextlib.suppress(OSError):
            status = path.stat()
            files.append((status.st_mtime, status.st_size, path))
    total = 0
    for modified, size, path in sorted(files, reverse=True):
        total += size
        is_surplus = total > MAX_BYTES and not path.name.startswith(LATCH_START)
        if path != sparing and (is_surplus or time.time() - modified > MAX_AGE_S):
            with contextlib.suppress(OSError):
                path.unlink()
