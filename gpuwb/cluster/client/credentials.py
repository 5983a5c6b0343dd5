"""Where a cluster is and who we are there: from a kubeconfig, or from the pod's service account."""

import contextlib
import functools
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import urllib3

from gpuwb.errors import UsageError, suggestion
from gpuwb.files.places import pod_path

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_CONNECTIONS = 32
# The client's errors go on to quote the file's entries, tokens and all, or whatever a credential plugin printed.
_HARMLESS_CAUSES = re.compile(
    r"Expected key \S+|Expected only one object with name \S+|Expected object with name \S+|file is empty"
    r"|File does not exist|process returned -?\d+|failed to decode process output|missing key '\w+'"
    r"|missing [\w ]+ field|plugin api version \S+ does not match \S+|No such file or directory|Permission denied"
)


class NoClusterError(UsageError):
    """No kubeconfig names a cluster, and this is no pod."""


@dataclass(frozen=True)
class Credentials:
    context: str
    server: str
    pool: urllib3.PoolManager = field(repr=False)
    # Called for each request, because tokens expire. With True, the last answer was refused.
    authorization: Callable[[bool], str | None] = field(repr=False)


def find_credentials(context: str | None = None, kubeconfig: str | Path | None = None) -> Credentials:
    """Look where kubectl does: the given file, KUBECONFIG, ~/.kube/config, then the pod's service account."""
    named = str(kubeconfig or os.environ.get("KUBECONFIG") or "")
    paths = [Path(path).expanduser() for path in (named or "~/.kube/config").split(os.pathsep) if path]
    present = [str(path) for path in paths if path.is_file()]
    if present:
        return _from_kubeconfig(os.pathsep.join(present), context)
    if not named and context is None and in_pod():
        return pod_credentials()
    raise NoClusterError(
        f"no cluster is configured: there is no kubeconfig at {named or '~/.kube/config'}. "
        "Set KUBECONFIG, start one with `gpuwb sandbox up`, or test this machine with --local."
    )


def in_pod() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and pod_path(f"{SERVICE_ACCOUNT}/token").is_file()


def pod_credentials() -> Credentials:
    """Needs no `kubernetes` package, which keeps the node image small and the runner quick to start."""
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    folder = pod_path(SERVICE_ACCOUNT)
    return Credentials(
        context="in-cluster",
        server=f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}",
        pool=urllib3.PoolManager(maxsize=_CONNECTIONS, ca_certs=str(folder / "ca.crt")),
        authorization=lambda _refused: f"Bearer {(folder / 'token').read_text().strip()}",
    )


def _from_kubeconfig(paths: str, context: str | None) -> Credentials:
    name, settings = _load_kubeconfig(paths, context)
    server, in_address = _split_url(settings.host, f"the server of context {name}")

    def authorization(refused: bool) -> str | None:
        nonlocal settings
        if refused:
            _, settings = _load_kubeconfig(paths, name)
            authorization_at.cache_clear()
            # Another thread may cache the refused token again.
            return authorization_at.__wrapped__(0)
        return authorization_at(int(time.monotonic()))

    # The client renews a token minutes before it expires, and asking it costs as much as a request.
    @functools.lru_cache(1)
    def authorization_at(_second: int) -> str | None:
        with _quoting_nothing(paths):
            # auth_settings runs the client's refresh hook, and with it any exec plugin whose token is due.
            value: str = (settings.auth_settings().get("BearerToken", {}).get("value") or "").strip()
        if not (value.isascii() and value.isprintable()):
            # The HTTP library would refuse it too, and quote it.
            raise UsageError(
                f"the token of context {name} holds a line break, or another character that is not allowed"
            )
        return value or in_address

    tls = {
        "maxsize": _CONNECTIONS,
        "cert_reqs": "CERT_REQUIRED" if settings.verify_ssl else "CERT_NONE",
        "ca_certs": settings.ssl_ca_cert,
        "cert_file": settings.cert_file,
        "key_file": settings.key_file,
        "server_hostname": settings.tls_server_name,
    }
    if not settings.verify_ssl:
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    return Credentials(
        context=name, server=server, pool=_pool(server, settings.proxy, tls), authorization=authorization
    )


def _pool(server: str, proxy: str | None, tls: dict[str, Any]) -> urllib3.PoolManager:
    from urllib.request import proxy_bypass

    host = urllib3.util.parse_url(server).host or ""
    if not proxy or host in ("127.0.0.1", "localhost", "[::1]") or proxy_bypass(host):
        return urllib3.PoolManager(**tls)
    address, authorization = _split_url(proxy, "the proxy, from the kubeconfig or the environment,")
    # urllib3 takes no notice of a password in the proxy's address.
    headers = {"Proxy-Authorization": authorization} if authorization else None
    return urllib3.ProxyManager(address, proxy_headers=headers, **tls)


def _split_url(url: str, what: str) -> tuple[str, str | None]:
    """The address, fit to be shown; and its user and password, as a header's value."""
    try:
        parts = urllib3.util.parse_url(url if "://" in url else f"http://{url}")
    except urllib3.exceptions.LocationParseError:
        parts = urllib3.util.Url()
    if parts.scheme not in ("http", "https") or not parts.host or "@" in (parts.path or ""):
        raise UsageError(f"{what} is not an http:// or https:// URL")
    headers = urllib3.make_headers(basic_auth=parts.auth and unquote(parts.auth, "latin-1"))
    return parts._replace(auth=None, query=None, fragment=None).url.rstrip("/"), headers.get("authorization")


def _harmless(message: object) -> str | None:
    found = _HARMLESS_CAUSES.search(str(message))
    return found[0] if found else None


def _without_plugin_output(record: logging.LogRecord) -> bool:
    """The client logs a failed plugin's output on the root logger, from where it would reach an executed notebook."""
    if record.module == "kube_config":
        cause = _harmless(record.msg) or "its answer is malformed"
        record.msg = f"the kubeconfig's credential plugin failed ({cause}): `kubectl version` shows what it says"
        record.args = ()
    return True


@contextlib.contextmanager
def _quoting_nothing(paths: str) -> Iterator[None]:
    logging.getLogger().addFilter(_without_plugin_output)
    try:
        yield
    except Exception as error:  # The client lets through whatever a malformed file provokes.
        raise UsageError(f"cannot use the kubeconfig {paths}: {_harmless(error) or 'it is malformed'}") from None


def _load_kubeconfig(paths: str, context: str | None) -> tuple[str, Any]:
    from kubernetes import client, config

    settings = client.Configuration()
    with _quoting_nothing(paths):
        merged = config.kube_config.KubeConfigMerger(paths).config
        names = [entry["name"] for entry in merged["contexts"]]
        name = context or merged.safe_get("current-context")
        if name in names:
            config.load_kube_config(paths, name, client_configuration=settings, persist_config=False)
    if not name:
        raise NoClusterError(f"the kubeconfig {paths} has no current context: choose one with --context")
    if name not in names:
        raise UsageError(f"the kubeconfig {paths} has no context {name!r}.{suggestion(name, names)}")
    return name, settings
