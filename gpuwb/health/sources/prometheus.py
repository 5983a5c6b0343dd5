"""The exporters' series for a whole fleet, in one query to a Prometheus server."""

import os
from urllib.parse import unquote

import msgspec
import urllib3

from gpuwb.cluster.nodes.exporters import read_bounded
from gpuwb.errors import GpuwbError, UsageError
from gpuwb.health.readers.exposition import Series
from gpuwb.health.readers.metrics import SERIES_PATTERN

TOKEN_VARIABLE = "GPUWB_PROMETHEUS_TOKEN"
_TIMEOUT = urllib3.Timeout(connect=5, read=20)
MAX_ANSWER_BYTES, _PATIENCE_S = 256 << 20, 60


class _Sample(msgspec.Struct):
    metric: dict[str, str]
    value: tuple[float, str]


class _Data(msgspec.Struct):
    result: list[_Sample]


class _Answer(msgspec.Struct):
    data: _Data | None = None
    error: str = ""
    warnings: list[str] = []


class Prometheus:
    def __init__(self, url: str) -> None:
        try:
            parts = urllib3.util.parse_url(url)
        except urllib3.exceptions.LocationParseError:
            parts = urllib3.util.Url()
        if parts.scheme not in ("http", "https") or not parts.host:
            # The text is not repeated, since it may hold a password.
            raise UsageError("the address of Prometheus must be a URL such as http://prometheus.example:9090")
        self.address = parts._replace(auth=None, query=None, fragment=None).url.rstrip("/")
        self._headers = urllib3.make_headers(accept_encoding=True, basic_auth=parts.auth and unquote(parts.auth))
        if token := os.environ.get(TOKEN_VARIABLE, "").strip():
            self._headers["authorization"] = f"Bearer {token}"
        self._pool = urllib3.PoolManager(retries=False, timeout=_TIMEOUT)

    def read(self) -> tuple[list[Series], list[str]]:
        """The series, and the server's warnings, which mean that some may be missing."""
        query = {"query": f'{{__name__=~"{SERIES_PATTERN}"}}'}
        try:
            response = self._pool.request(
                "GET", f"{self.address}/api/v1/query", fields=query, headers=self._headers, preload_content=False
            )
        except urllib3.exceptions.HTTPError as error:
            cause = error.__cause__.strerror if isinstance(error.__cause__, OSError) else None
            raise GpuwbError(f"cannot reach Prometheus at {self.address}: {cause or error}") from error
        body = read_bounded(response, f"the answer of {self.address}", MAX_ANSWER_BYTES, _PATIENCE_S)
        try:
            answer = msgspec.json.decode(body, type=_Answer)
            if answer.data is not None and not answer.error:
                return [_series(sample) for sample in answer.data.result], answer.warnings
        except ValueError:
            answer = _Answer()
        cause = answer.error[:200] or "that is no answer to a query"
        raise GpuwbError(f"Prometheus at {self.address} answered {response.status}: {cause}")


def _series(sample: _Sample) -> Series:
    labels = {name.lower(): value for name, value in sample.metric.items()}
    return Series(labels.pop("__name__", "").lower(), labels, float(sample.value[1]))
