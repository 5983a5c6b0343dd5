"""Records that their history could not take. Each waits in a file of its own, on whichever disk has room."""

import contextlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from gpuwb.files.writing import replace_file
from gpuwb.model.names import digest, shorten
from gpuwb.model.results.packing import MAX_UNPACKED_BYTES, UnreadableRecordError, pack, unpack
from gpuwb.model.results.records import Record

_log = logging.getLogger(__name__)


def set_aside(history: Path, record: Record) -> Path | None:
    """None if no folder would take it."""
    packed = pack(record, MAX_UNPACKED_BYTES)
    # A run's later record gets another name, or whoever is taking in the earlier one would delete it.
    name = f"{shorten(record.run)}-{digest(f'{record.origin} {record.finished}')}.json.gz"
    for folder in _folders(history):
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            if _is_ours(folder):
                replace_file(folder / name, packed)
                return folder / name
    return None


def waiting(history: Path) -> Iterator[tuple[Path, Record]]:
    for path in (path for folder in _folders(history) if _is_ours(folder) for path in folder.glob("*.json.gz")):
        try:
            yield path, unpack(path.read_bytes())
        except FileNotFoundError:
            # Another process has just taken it in.
            continue
        except (OSError, UnreadableRecordError) as error:
            _log.warning("the record %s is ignored: %s", path, error)


def _folders(history: Path) -> list[Path]:
    """The longest-lived first: /var/tmp outlasts a reboot, and /dev/shm has room when every disk is full."""
    name = f"gpuwb-unsaved-{os.getuid()}-{digest(str(history))}"
    shared = dict.fromkeys(filter(None, (os.environ.get("TMPDIR"), "/var/tmp", "/tmp", "/dev/shm")))
    return [history.with_suffix(".unsaved"), *(Path(folder, name) for folder in shared)]


def _is_ours(folder: Path) -> bool:
    """Anyone may make a folder of that name in a shared one."""
    try:
        return folder.lstat().st_uid == os.getuid()
    except OSError:
        return False
