"""Notebooks under papermill, plain and as gpuwb runs it, and the secrets that must stay out of all they leave."""

import base64
import gzip
import io
import json
import socket
import subprocess
import sys
import threading
import traceback
import zipfile
from pathlib import Path

import nbformat
import psutil
import pytest
import yaml

import gpuwb
from gpuwb.archive.destination import check_destination, holds_credentials
from gpuwb.automation.any_notebook import Notebook
from gpuwb.automation.carried_files import take_files
from gpuwb.automation.notebooks import run_notebook
from gpuwb.cluster.client.api import Api
from gpuwb.cluster.client.credentials import find_credentials
from tests.commands import ROOT, command, program

SECRET = "PLANTED"


def papermill(*arguments):
    done = subprocess.run(
        [program("papermill"), ROOT / "notebooks" / "manual_campaign.ipynb", "out.ipynb", *arguments],
        capture_output=True,
        text=True,
        check=False,
    )
    cells = {cell.id: cell for cell in nbformat.read("out.ipynb", 4).cells}
    errors = {
        name: output.evalue for name, cell in cells.items() for output in cell.get("outputs", ()) if "evalue" in output
    }
    return done.returncode, cells, errors


def test_a_faulty_node_raises_only_in_the_last_cell(wb, node):
    name = node(name="007", faults={1: "stuck-bit"})
    status, cells, errors = papermill(
        "-r", "nodes", name, "-p", "recipe", "mem", "-p", "dry_run", "false", "-p", "gpus", "1"
    )
    assert status != 0
    assert list(errors) == ["exit"]
    assert "1 failed" in errors["exit"]
    assert all(cells[name].outputs for name in ("plan", "run", "verdict", "grid", "values", "events"))


@pytest.mark.parametrize("arguments", [("-p", "dry_run", "true"), ("-p", "fail_on", "never")])
def test_a_dry_run_and_fail_on_never_exit_0(wb, node, view, arguments):
    name = node(gpus=1, faults={0: "stuck-bit"})
    status, _, errors = papermill("-p", "nodes", f"[{name}]", "-p", "recipe", "mem", *arguments)
    assert (status, errors) == (0, {})
    assert len(view.events(name)) == (0 if "dry_run" in arguments else 1)


def test_a_bad_parameter_stops_the_notebook_before_it_acts():
    status, _, errors = papermill("-p", "dryrun", "True")
    assert status != 0
    assert "no parameter 'dryrun'. Did you mean 'dry_run'?" in errors["connect"]
    # As papermill gives `-p nodes 001` and `-p dry_run maybe`.
    for variables, cause in (({"nodes": 1}, "papermill -r nodes"), ({"dry_run": "maybe"}, "dry_run")):
        with pytest.raises(gpuwb.UsageError, match=cause):
            gpuwb.notebook_parameters(variables)


def test_the_notebooks_are_saved_without_outputs():
    notebooks = [nbformat.read(path, 4) for path in (ROOT / "notebooks").glob("*.ipynb")]
    assert notebooks
    assert not any(cell.get("outputs") for notebook in notebooks for cell in notebook.cells)


def write_notebook(path, *sources, encoding="utf-8"):
    """With no kernel named in it."""
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    cells[0].metadata.tags = ["parameters"]
    path.parent.mkdir(exist_ok=True)
    path.write_text(nbformat.writes(nbformat.v4.new_notebook(cells=cells)), encoding=encoding)
    return path


def files_holding(folder, *secrets):
    def content(path):
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                return b"".join(map(archive.read, archive.namelist()))
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()

    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if any(secret.encode() in content(path) for secret in secrets)]


def test_a_dead_kernel_leaves_the_cells_that_ran_and_no_secret_parameter(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    cells = (
        "url = token = names = folder = None",
        "assert (len(token), names, folder) == (7, ['a', 'b'], 'c')\nprint('reading', url)",
        "url",
        "import os\nos.kill(os.getpid(), 9)",
        "print('never')",
    )
    source = write_notebook(tmp_path / "{braces}" / "mine.ipynb", *cells, encoding="utf-16")
    url = f"https://user:{SECRET}@example.invalid/a?sig={SECRET}"
    values = {"url": url, "token": SECRET, "names": ("a", "b"), "folder": Path("c")}

    problem = run_notebook(str(source.with_suffix("")), values, source.with_name("out.html"))

    assert "kernel failed" in problem
    assert "reading https://example.invalid/a" in source.with_name("out.html").read_text()
    executed = nbformat.read(source.with_name("out.ipynb"), 4)
    assert [cell.metadata.papermill.status for cell in executed.cells[-3:]] == ["completed", "failed", "pending"]
    assert executed.metadata.papermill.parameters["names"] == ["a", "b"]
    assert files_holding(tmp_path, SECRET) == []


def test_a_notebook_may_end_itself_early_and_leaves_no_socket_open(tmp_path):
    notebook = Notebook(str(write_notebook(tmp_path / "mine.ipynb", "a = 1", "raise SystemExit(0)", "1 / 0")))
    before = psutil.Process().num_fds()
    assert notebook.run({}, "out.html", io.StringIO()).exit_status == 0
    # A first use of zmq keeps a few.
    assert psutil.Process().num_fds() < before + 8


@pytest.fixture
def port():
    """A socket of our own on the loopback, which refuses until it is told to listen."""
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        yield own


def test_no_secret_reaches_what_a_watch_a_campaign_or_an_archive_leaves(wb, node, sandbox, port, tmp_path, monkeypatch):
    token = yaml.safe_load(sandbox.kubeconfig.read_text())["users"][0]["user"]["token"]
    monkeypatch.setenv("GPUWB_PUBLISH", str(tmp_path / "published"))
    monkeypatch.setenv("GPUWB_PROMETHEUS_TOKEN", SECRET)
    result = wb.test("mem", nodes=node(gpus=1, faults={0: "stuck-bit"})).wait()
    result.report("campaign.html")
    result.export("tables")
    wb.evidence(result.table()["uuid"][0], "evidence.zip")
    url = f"http://user:{SECRET}@127.0.0.1:{port.getsockname()[1]}/?key={SECRET}"
    with (tmp_path / "watch.log").open("w") as log:
        watch = command("watch", "--once", "--prometheus", url, "--report", "watch.html")
        subprocess.run(watch, stdout=log, stderr=log, check=False)

    assert "cannot reach Prometheus" in (tmp_path / "published" / "reports" / "watch.ipynb").read_text()
    assert list((tmp_path / "published" / "records").iterdir())
    assert files_holding(tmp_path, SECRET, token) == []


def kubeconfig(user, cluster):
    document = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", **user}],
    }
    Path("kubeconfig").write_text(json.dumps(document))
    return "kubeconfig"


def plugin(code):
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable, "args": ["-c", code]}}


@pytest.mark.parametrize(
    ("user", "cluster", "cause"),
    [
        ({"token": SECRET}, {}, "Expected key user"),
        ({"user": {"token": f"{SECRET}\n{SECRET}"}}, {}, "holds a line break"),
        ({"user": {"token": f"{SECRET}\n"}}, {}, "cannot reach"),
        ({"user": {"client-key": SECRET}}, {}, "File does not exist"),
        ({"user": {"auth-provider": {"name": "oidc", "config": {"refresh-token": SECRET}}}}, {}, "key id-token"),
        ({"user": plugin(f"raise SystemExit('+ TOKEN={SECRET}')")}, {}, "plugin failed (process returned 1)"),
        ({"user": plugin(f"print('{SECRET}')")}, {}, "failed to decode"),
        ({"user": {}}, {"server": f"https://admin:{SECRET}@ADDRESS"}, "cannot reach"),
        ({"user": {}}, {"server": f"https://admin:{SECRET}/x@ADDRESS"}, "is not an http"),
        ({"user": {}}, {"server": "https://a.invalid", "proxy-url": f"socks5://a:{SECRET}@ADDRESS"}, "is not an http"),
    ],
)
def test_a_faulty_kubeconfig_is_explained_and_never_quoted(user, cluster, cause, port, caplog):
    address = f"127.0.0.1:{port.getsockname()[1]}"
    cluster = {key: url.replace("ADDRESS", address) for key, url in ({"server": "https://ADDRESS"} | cluster).items()}
    with pytest.raises(gpuwb.GpuwbError) as raised:
        Api(find_credentials(kubeconfig=kubeconfig(user, cluster)), patience_s=0).send("GET", "/version")
    said = "".join(traceback.format_exception(raised.value)) + caplog.text
    assert cause in said
    assert SECRET not in said


def test_a_proxys_password_goes_to_the_proxy_alone(port, monkeypatch):
    monkeypatch.setenv("no_proxy", "")
    heard = []

    def refuse():
        with port.accept()[0] as connection:
            heard.append(connection.recv(4096))
            connection.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")

    port.listen()
    threading.Thread(target=refuse, daemon=True).start()
    cluster = {"server": "https://a.invalid", "proxy-url": f"http://me:{SECRET}@127.0.0.1:{port.getsockname()[1]}"}
    with pytest.raises(gpuwb.ClusterError, match="403") as raised:
        Api(find_credentials(kubeconfig=kubeconfig({"user": {}}, cluster)), patience_s=0).send("GET", "/version")
    assert b"Proxy-Authorization: Basic " + base64.b64encode(f"me:{SECRET}".encode()) in heard[0]
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("url", [f"s3://key:{SECRET}@bucket", f"az://box/a?sig={SECRET}", f"gs://a:{SECRET}/b@bucket"])
def test_credentials_in_a_url_are_refused_for_a_bucket_and_for_a_pod(url, monkeypatch):
    monkeypatch.setenv("GPUWB_PUBLISH", url)
    for use in (lambda: check_destination(url), lambda: take_files({"prometheus": url})):
        with pytest.raises(gpuwb.UsageError, match="credentials") as raised:
            use()
        assert SECRET not in str(raised.value)
    assert not holds_credentials("abfs://box@account.dfs.core.windows.net/a")
