"""The one module that sends requests to the API server. It owns retries, paging and watches.

Answers are decoded straight into partial structs, which costs a fraction of the official client's typed models.
Any request may be sent twice, so every object is created under a name of the caller's choosing.
"""

import functools
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlencode

import msgspec
import urllib3

from gpuwb.cluster.client.credentials import Credentials
from gpuwb.errors import ClusterError

T = TypeVar("T")
Query = Mapping[str, str | int | None]

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

# A server that has never answered is probably the wrong one; one that has is probably restarting.
_FIRST_CONTACT_PATIENCE_S = 2.0
_RETRIED = (429, 500, 502, 503, 504)
_DISCOVERY_S = 600
_WATCH_S, _WATCH_PATIENCE_S = 240, 3.0
_MISSING_RIGHT = re.compile(
    r'User "(.*?)" cannot (\w+) resource "(.*?)" in API group ".*?"(?: in the namespace "(.*?)")?'
)


@dataclass(frozen=True)
class Resource:
    api_version: str
    plural: str

    def path(self, namespace: str | None = None, name: str | None = None, subresource: str | None = None) -> str:
        parts = ["/apis" if "/" in self.api_version else "/api", self.api_version]
        parts += ["namespaces", quote(namespace, safe="")] if namespace else []
        parts += [self.plural, quote(name, safe=":")] if name else [self.plural]
        return "/".join([*parts, subresource] if subresource else parts)


NODES = Resource("v1", "nodes")
PODS = Resource("v1", "pods")
EVENTS = Resource("v1", "events")
CONFIG_MAPS = Resource("v1", "configmaps")
SECRETS = Resource("v1", "secrets")
NAMESPACES = Resource("v1", "namespaces")
SERVICE_ACCOUNTS = Resource("v1", "serviceaccounts")
JOBS = Resource("batch/v1", "jobs")
LEASES = Resource("coordination.k8s.io/v1", "leases")


class ApiError(ClusterError):
    """The server's refusal, in its own words."""

    def __init__(self, status: int, message: str, *, is_for_want_of_rights: bool = False) -> None:
        super().__init__(message)
        # Admission refuses with 403 too.
        self.status, self.is_for_want_of_rights = status, is_for_want_of_rights

    @property
    def is_final(self) -> bool:
        """Whether asking again would get the same answer."""
        return self.status not in _RETRIED


class _ListMeta(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    token: str = msgspec.field(name="continue", default="")


class _Page(msgspec.Struct, Generic[T]):
    metadata: _ListMeta
    items: list[T] | None = None


class _Change(msgspec.Struct):
    type: str
    object: msgspec.Raw


class _Versioned(msgspec.Struct):
    metadata: _ListMeta


class _Status(msgspec.Struct):
    code: int = 500
    message: str = ""


_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = functools.cache(msgspec.json.Decoder)
_parsed_date: Callable[[str], datetime] = functools.lru_cache(2)(parsedate_to_datetime)


class Api:
    """Safe to share between threads."""

    def __init__(self, credentials: Credentials, patience_s: float = 30.0) -> None:
        self.credentials = credentials
        self.patience_s = patience_s
        # The Date of the server's last answer, and when it came.
        self._last_answer: tuple[str | None, float] | None = None
        self._discovery: dict[str, tuple[float, dict[str, Any]]] = {}

    def now(self) -> datetime:
        """The server's time, to the second. Ages are judged by it, since a laptop's clock may be wrong."""
        date, received = self._last_answer or (None, 0.0)
        if date is None:
            return datetime.now(UTC)
        return _parsed_date(date) + timedelta(seconds=time.monotonic() - received)

    def get(self, path: str, kind: type[T]) -> T:
        return self._decode(path, kind, self.send("GET", path).data)

    def find(self, path: str, kind: type[T]) -> T | None:
        """Like `get`, with None for an object that does not exist."""
        try:
            return self.get(path, kind)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def discovered(self, path: str) -> dict[str, Any]:
        """A page of API discovery, empty if there is none. It is remembered for a while."""
        read, page = self._discovery.get(path, (None, {}))
        if read is None or time.monotonic() - read > _DISCOVERY_S:
            page = self.find(path, dict) or {}
            self._discovery[path] = time.monotonic(), page
        return page

    def items(self, path: str, kind: type[T], query: Query | None = None, *, metadata_only: bool = False) -> list[T]:
        return [item for page, _ in self.pages(path, kind, query, metadata_only=metadata_only) for item in page]

    def pages(
        self, path: str, kind: type[T], query: Query | None = None, *, metadata_only: bool = False
    ) -> Iterator[tuple[list[T], str]]:
        """Each page of a listing, with the version that a watch would go on from."""
        page_of, token = _Page[kind], None  # type: ignore[valid-type]
        accept = _METADATA_ONLY if metadata_only else "application/json"
        while token != "":
            paged = {"limit": 500, **(query or {}), "continue": token}
            page = self._decode(path, page_of, self.send("GET", path, query=paged, accept=accept).data)
            token = page.metadata.token
            yield page.items or [], page.metadata.resource_version

    def create(self, path: str, body: object) -> bool:
        """False if the name is taken, which includes an earlier try of this very request."""
        try:
            self.send("POST", path, body=body)
        except ApiError as error:
            if error.status != 409:
                raise
            return False
        return True

    def patch(self, path: str, body: object, content_type: str = MERGE_PATCH) -> None:
        """With a resourceVersion in the body this is compare-and-swap, and a lost race is ApiError 409."""
        query = {"force": "true"} if content_type == APPLY_PATCH else {}
        self.send("PATCH", path, body=body, content_type=content_type, query={"fieldManager": "gpuwb", **query})

    def delete(self, path: str, *, version: str | None = None, grace_s: int | None = None) -> bool:
        """Delete an object with its dependants. False if it is gone already, or has changed since `version`."""
        options: dict[str, Any] = {"propagationPolicy": "Background", "gracePeriodSeconds": grace_s}
        if version:
            options["preconditions"] = {"resourceVersion": version}
        try:
            self.send("DELETE", path, body=options)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            return False
        return True

    def watch(
        self, path: str, version: str, query: Query | None = None, *, quiet_s: float = _WATCH_S + 30
    ) -> urllib3.BaseHTTPResponse:
        """Open a stream of the changes after `version`, for `changes` to read. It ends after `quiet_s` of silence."""
        watching = {"watch": "true", "resourceVersion": version, "allowWatchBookmarks": "true"}
        query = {**(query or {}), **watching, "timeoutSeconds": _WATCH_S}
        # Its caller tries again, and can meanwhile say that the server is away.
        return self.send("GET", path, query=query, stream=True, patience_s=_WATCH_PATIENCE_S, timeout_s=quiet_s)

    def send(
        self,
        method: str,
        path: str,
        *,
        query: Query | None = None,
        body: object = None,
        content_type: str = "application/json",
        accept: str = "application/json, */*",
        stream: bool = False,
        patience_s: float | None = None,
        timeout_s: float = 70,
    ) -> urllib3.BaseHTTPResponse:
        """One request, tried again with back-off while the server is away, overloaded or failing."""
        parameters = urlencode({key: value for key, value in (query or {}).items() if value is not None})
        url = f"{self.credentials.server}{path}?{parameters}".rstrip("?")
        headers = {"Accept": accept, "Content-Type": content_type, "User-Agent": "gpuwb"}
        # On loopback too, so that the sandbox's tests and benchmarks take the path that real clusters do.
        headers["Accept-Encoding"] = "identity" if stream else "gzip"
        payload = None if body is None else msgspec.json.encode(body)
        began, pause, refused = time.monotonic(), 0.1, False
        while True:
            if authorization := self.credentials.authorization(refused):
                headers["Authorization"] = authorization
            try:
                response = self.credentials.pool.request(
                    method,
                    url,
                    body=payload,
                    headers=headers,
                    retries=False,
                    preload_content=not stream,
                    timeout=urllib3.Timeout(connect=10, read=timeout_s),
                )
            except urllib3.exceptions.HTTPError as error:
                failure: ClusterError = self._unreachable(error)
            else:
                self._last_answer = response.headers.get("Date"), time.monotonic()
                if response.status < 300:
                    return response
                if response.status == 401 and not refused:
                    refused = True
                    continue
                said = _start_of(response) if stream else response.data
                if response.status not in _RETRIED:
                    # Held in a variable, it would form a cycle that keeps every caller's objects in memory.
                    raise self._refusal(response.status, said)
                failure = self._refusal(response.status, said)
                asked = response.headers.get("Retry-After", "")
                pause = max(pause, float(asked)) if asked.isdecimal() else pause
            patience = self.patience_s if self._last_answer else min(self.patience_s, _FIRST_CONTACT_PATIENCE_S)
            if time.monotonic() - began + pause > (patience if patience_s is None else patience_s):
                raise failure
            time.sleep(pause * random.uniform(1, 1.25))
            pause = min(2 * pause, 2.0)

    def _unreachable(self, error: Exception) -> ClusterError:
        cause = error.__cause__.strerror if isinstance(error.__cause__, OSError) else None
        where = f"{self.credentials.server} (context {self.credentials.context})"
        return ClusterError(f"cannot reach the API server at {where}: {cause or error}")

    def _refusal(self, status: int, body: bytes) -> ApiError:
        try:
            message = _decoder(_Status).decode(body).message
        except (msgspec.DecodeError, RecursionError):
            message = body.decode(errors="replace").strip()[:300]
        if missing := _MISSING_RIGHT.search(message):
            user, verb, resource, namespace = missing.groups()
            scope = f"in namespace {namespace}" if namespace else "across the cluster"
            message = f"{user} does not have permission to {verb} {resource} {scope}"
        if status == 401:
            message = f"the cluster does not accept the credentials of context {self.credentials.context}"
        if status == 429:
            said = f": {message}" if message else ""
            message = f"the Kubernetes API server is rate-limiting requests (HTTP 429){said}. Try again later"
        return ApiError(status, message or f"the API server answered {status}", is_for_want_of_rights=bool(missing))

    def _decode(self, path: str, kind: type[T], body: bytes) -> T:
        try:
            value: T = _decoder(kind).decode(body)
        except msgspec.DecodeError as error:
            # Such as a proxy's sign-in page.
            raise ClusterError(f"cannot read what {self.credentials.server} answered for {path}: {error}") from error
        return value


def _start_of(stream: urllib3.BaseHTTPResponse) -> bytes:
    """A pod behind the proxy can refuse at any length."""
    try:
        return stream.read(1 << 16)
    except urllib3.exceptions.HTTPError:
        return b""
    finally:
        stream.close()


def changes(stream: urllib3.BaseHTTPResponse, kind: type[T]) -> Iterator[tuple[str, T | None, str]]:
    """Each change in a watch: its type, the object (None for a bookmark) and the version to resume from.

    Ends when the connection does. A version that is too old raises ApiError 410.
    """
    pending = b""
    try:
        for chunk in stream.stream(None):
            *lines, pending = (pending + chunk).split(b"\n")
            for line in lines:
                change = _decoder(_Change).decode(line)
                if change.type == "ERROR":
                    status = _decoder(_Status).decode(change.object)
                    raise ApiError(status.code, status.message)
                version = _decoder(_Versioned).decode(change.object).metadata.resource_version
                yield change.type, None if change.type == "BOOKMARK" else _decoder(kind).decode(change.object), version
    except msgspec.ValidationError as error:
        raise ClusterError(f"the API server sent an object that gpuwb cannot read: {error}") from error
    except (urllib3.exceptions.HTTPError, OSError, msgspec.DecodeError):
        # A connection that is being shut down can end in half a line, or in undecrypted bytes.
        return
    finally:
        stream.close()
