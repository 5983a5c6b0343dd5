"""What import-linter cannot see: a method that is called on a handle that was passed in."""

import ast

from gpuwb.cluster.client.api import Api
from tests.commands import ROOT

REQUESTS = {name for name in vars(Api) if not name.startswith("_")} - {"now"}


def requests_in(path):
    used = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute))
    return [node.lineno for node in used if node.attr in REQUESTS and ast.unparse(node.value).endswith("api")]


def test_only_the_cluster_package_sends_a_request_to_kubernetes():
    """The sandbox does too, as the kubelets that it stands for."""
    senders = {path.relative_to(ROOT).parts[1] for path in ROOT.glob("gpuwb/**/*.py") if requests_in(path)}
    assert senders == {"cluster", "sandbox"}
