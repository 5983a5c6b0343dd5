"""Copying reports and records to a bucket or a folder. A failed upload is a warning: the local files stay."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gpuwb.config.settings import load_settings
from gpuwb.errors import UsageError
from gpuwb.files.text import without_secrets
from gpuwb.files.writing import replace_file
from gpuwb.model.results.packing import pack
from gpuwb.model.results.records import Origin, Record

_log = logging.getLogger(__name__)

_FOLDER = ("file", "local")
_AZURE = ("az", "abfs", "abfss")
_BUCKET = ("gs", "gcs", "s3", "s3a", *_AZURE)
# Where another URL has its user, Azure's long form has the container.
_AZURE_CONTAINER = re.compile(r"(?<=://)[a-z0-9-]+@(?=[a-z0-9]+\.(?:dfs|blob)\.core\.)")


class _File(NamedTuple):
    name: str
    content: bytes
    may_replace: bool = True


def holds_credentials(url: str) -> bool:
    url = _AZURE_CONTAINER.sub("", url)
    return without_secrets(url) != url


def check_destination() -> None:
    """Raise now for a kind of URL that could never be written. It contacts nothing."""
    if not (url := load_settings().publish):
        return
    import fsspec

    protocol, refusal = fsspec.utils.get_protocol(url), f"cannot publish to {without_secrets(url)}"
    if protocol in _BUCKET and holds_credentials(url):
        # The clouds' libraries would take them for part of the bucket's name, or of each file's.
        raise UsageError(f"{refusal}: credentials go in that cloud's environment variables, not in the URL")
    try:
        fsspec.get_filesystem_class(protocol)
    except ImportError:
        raise UsageError(f"{refusal}: install gpuwb with its extra `buckets`") from None
    except ValueError:
        raise UsageError(f"{refusal}: give a folder, or a gs://, s3:// or az:// URL") from None


def publish_reports(*paths: Path) -> None:
    _publish(_File(f"reports/{path.name}", path.read_bytes()) for path in paths)


def publish_records(records: Iterable[Record]) -> None:
    """A placeholder never takes the place of a record that was published earlier."""
    _publish(_File(f"records/{item.run}.json.gz", pack(item), item.origin is Origin.RUNNER) for item in records)


def _publish(files: Iterable[_File]) -> None:
    if not (url := load_settings().publish):
        return
    import fsspec

    try:
        check_destination()
        protocol = fsspec.utils.get_protocol(url)
        # Older versions of adlfs would write anonymously, and not look for Azure's usual credentials.
        options: dict[str, Any] = {"anon": False} if protocol in _AZURE else {}
        store, root = fsspec.url_to_fs(url, **options)
        for name, content, may_replace in files:
            path = f"{root.rstrip('/')}/{name}"
            if not may_replace and _is_there(store, path):
                continue
            if protocol in _FOLDER:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                replace_file(Path(path), content)
            else:
                store.pipe_file(path, content)
    except UsageError as error:
        _log.warning("%s", error)
    except Exception as error:  # Each cloud's library has errors of its own.
        # A library may quote any part of the URL.
        cause = type(error).__name__ if holds_credentials(url) else without_secrets(f"{type(error).__name__}: {error}")
        _log.warning("cannot publish to %s (the local files are kept): %s", without_secrets(url), cause)


def _is_there(store: Any, path: str) -> bool:
    try:
        return bool(store.exists(path))
    except OSError:
        # The right to write may come without the right to look.
        return False
