"""Copying reports and records to a bucket or a folder. A failed upload is a warning: the local files stay."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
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
_MOST_INDEXED = 500

Index = Callable[[Mapping[str, tuple[bytes, datetime]]], str | None]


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


def publish_pages(paths: Iterable[Path], index_name: str, head_bytes: int, index: Index) -> None:
    """The index is made from the pages that are there, whoever published them."""

    def write_index(store: Any, root: str) -> Iterator[_File]:
        store.invalidate_cache()
        listed = (item for item in store.ls(f"{root}/reports", detail=True) if item["name"].endswith(".html"))
        written = {item["name"]: _written(item) for item in listed}
        names = sorted(written, key=lambda name: (name.endswith(f"/{index_name}"), written[name]))[-_MOST_INDEXED:]
        heads = store.cat_ranges(names, 0, head_bytes)
        found = zip(names, heads, strict=True)
        if text := index({Path(name).name: (head, written[name]) for name, head in found if isinstance(head, bytes)}):
            yield _File(f"reports/{index_name}", text.encode())

    if _publish(lambda *_: (_File(f"reports/{path.name}", path.read_bytes()) for path in paths)):
        _publish(write_index, "cannot write the index of %s (the pages are published): %s")


def _written(listed: Mapping[str, Any]) -> datetime:
    """Each cloud's library has its own key for it."""
    time = next(filter(None, map(listed.get, ("LastModified", "last_modified", "mtime"))), 0)
    return time if isinstance(time, datetime) else datetime.fromtimestamp(time, UTC)


def publish_records(records: Iterable[Record]) -> None:
    """A placeholder never takes the place of a record that was published earlier."""
    _publish(
        lambda *_: (_File(f"records/{one.run}.json.gz", pack(one), one.origin is Origin.RUNNER) for one in records)
    )


def _publish(
    files: Callable[[Any, str], Iterable[_File]], warning: str = "cannot publish to %s (the local files are kept): %s"
) -> bool:
    if not (url := load_settings().publish):
        return False
    import fsspec

    try:
        check_destination()
        protocol = fsspec.utils.get_protocol(url)
        # Older versions of adlfs would write anonymously, and not look for Azure's usual credentials.
        options: dict[str, Any] = {"anon": False} if protocol in _AZURE else {}
        store, root = fsspec.url_to_fs(url, **options)
        for name, content, may_replace in files(store, root.rstrip("/")):
            path = f"{root.rstrip('/')}/{name}"
            if not may_replace and _is_there(store, path):
                continue
            if protocol in _FOLDER:
                Path(path).parent.mkdir(parents=True, exist_ok=True)
                replace_file(Path(path), content)
            else:
                store.pipe_file(path, content, **(_as_page(protocol) if name.endswith(".html") else {}))
    except UsageError as error:
        _log.warning("%s", error)
    except Exception as error:  # Each cloud's library has errors of its own.
        # A library may quote any part of the URL.
        cause = type(error).__name__ if holds_credentials(url) else without_secrets(f"{type(error).__name__}: {error}")
        _log.warning(warning, without_secrets(url), cause)
    else:
        return True
    return False


def _as_page(protocol: str) -> dict[str, Any]:
    """Without its content type, a browser would download the page and not show it."""
    html = "text/html; charset=utf-8"
    if protocol in _AZURE:
        from azure.storage.blob import ContentSettings

        return {"content_settings": ContentSettings(content_type=html)}
    return {"ContentType" if protocol.startswith("s3") else "content_type": html}


def _is_there(store: Any, path: str) -> bool:
    try:
        return bool(store.exists(path))
    except OSError:
        # The right to write may come without the right to look.
        return False
