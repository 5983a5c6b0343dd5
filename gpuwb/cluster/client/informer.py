"""A local copy of a collection, kept current by one watch, so that nothing has to be polled."""

import contextlib
import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import urllib3

from gpuwb.cluster.client.api import Api, ApiError, Query, changes
from gpuwb.cluster.client.objects import Meta
from gpuwb.errors import GpuwbError


class _Object(Protocol):
    @property
    def metadata(self) -> Meta: ...


T = TypeVar("T", bound=_Object)


class Informer(Generic[T]):
    """Calls `on_change(object, deleted)` for each object at `start`, then from its own thread for each change.

    After a gap too long to resume from, it lists again and reports the difference, so no deletion is missed.
    """

    def __init__(
        self, api: Api, path: str, kind: type[T], on_change: Callable[[T, bool], None], query: Query | None = None
    ) -> None:
        self._api, self._path, self._kind, self._query, self._on_change = api, path, kind, query, on_change
        self._objects: dict[str, T] = {}
        self._version = ""
        self._stream: urllib3.BaseHTTPResponse | None = None
        self._stopped = threading.Event()
        # Why the copy is not current, while it is not.
        self.problem: GpuwbError | None = None

    def start(self) -> None:
        self._list()
        threading.Thread(target=self._follow, name=f"watch {self._path}", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        if self._stream is not None:
            # Raises if the stream has just ended by itself.
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                self._stream.shutdown()

    def _list(self) -> None:
        pages = list(self._api.pages(self._path, self._kind, self._query))
        listed = {item.metadata.uid: item for page, _ in pages for item in page}
        before, self._objects, self._version = self._objects, listed, pages[-1][1]
        for uid in before.keys() - listed.keys():
            self._on_change(before[uid], True)
        for uid, item in listed.items():
            if uid not in before or before[uid].metadata.resource_version != item.metadata.resource_version:
                self._on_change(item, False)

    def _follow(self) -> None:
        while not self._stopped.is_set():
            try:
                if not self._version:
                    self._list()
                self._watch()
            except GpuwbError as error:
                # 504 is the answer to a version from the future, as after a restored etcd.
                if isinstance(error, ApiError) and error.status in (410, 504):
                    self._version = ""
                else:
                    self.problem = error
            self._stopped.wait(0.5)

    def _watch(self) -> None:
        self._stream = self._api.watch(self._path, self._version, self._query)
        self.problem = None
        if self._stopped.is_set():
            self._stream.close()
            return
        for change, item, version in changes(self._stream, self._kind):
            self._version = version
            if item is None:
                continue
            if change == "DELETED":
                self._objects.pop(item.metadata.uid, None)
            else:
                self._objects[item.metadata.uid] = item
            self._on_change(item, change == "DELETED")
