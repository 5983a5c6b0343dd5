"""The sandbox's own kubeconfig. The user's is never touched."""

import base64
import json

import urllib3

from gpuwb.cluster.client.api import Api
from gpuwb.cluster.client.credentials import Credentials
from gpuwb.files.reading import read_documents
from gpuwb.sandbox.layout import Layout

CONTEXT = "gpuwb-sandbox"


def write_kubeconfig(layout: Layout, port: int, token: str) -> None:
    authority = base64.b64encode(layout.authority.read_bytes()).decode()
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority-data": authority}
    document = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": CONTEXT,
        "contexts": [{"name": CONTEXT, "context": {"cluster": CONTEXT, "user": CONTEXT}}],
        "clusters": [{"name": CONTEXT, "cluster": cluster}],
        "users": [{"name": CONTEXT, "user": {"token": token}}],
    }
    layout.kubeconfig.touch(0o600)
    layout.kubeconfig.write_text(json.dumps(document, indent=2))


def admin_api(layout: Layout, patience_s: float = 60.0) -> Api:
    """Spares the start-up the import of the `kubernetes` package."""
    # `kubectl config set-context` rewrites the file as YAML, and may add entries.
    document = read_documents(layout.kubeconfig)[0]
    cluster, user = (
        next(entry[part] for entry in document[f"{part}s"] if entry["name"] == CONTEXT) for part in ("cluster", "user")
    )
    credentials = Credentials(
        context=CONTEXT,
        server=cluster["server"],
        pool=urllib3.PoolManager(maxsize=32, ca_certs=str(layout.authority)),
        authorization=lambda _refused: f"Bearer {user['token']}",
    )
    return Api(credentials, patience_s)
