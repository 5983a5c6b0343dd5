"""The README's and the docs' examples, run as written. A line that is to exit non-zero says so: `# exits 1`."""

import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.commands import BIN, ROOT, program
from tests.in_process import called

PAGES = sorted(str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")])
WITH_OWN_SANDBOX = ("docs/tutorial.md", "docs/reference/sandbox.md")


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def shell(programs, tmp_path_factory):
    """The environment of someone who has started the sandbox, with its built-in fleet."""
    from gpuwb.sandbox.control import Sandbox

    home = tmp_path_factory.mktemp("docs")
    with Sandbox.start(folder=home / "sandbox") as sandbox:
        path = os.pathsep.join(
            [
                str(program("gpuwb").parent),
                str(BIN),
                *([str(Path(programs.kubectl).parent)] if programs.kubectl else []),
                os.environ["PATH"],
            ]
        )
        yield {"PATH": path, "GPUWB_HOME": str(home), "KUBECONFIG": str(sandbox.kubeconfig)}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_the_examples_run(page, shell, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    for name in ["PATH"] if page in WITH_OWN_SANDBOX else shell:
        monkeypatch.setenv(name, shell[name])
    checked = r'{ \1; } && status=0 || status=$?; test "$status" = \2'
    scripts = {
        language: "".join(text for kind, text in examples(page) if kind == language) for language in ("sh", "python")
    }
    script = re.sub(r"^(.*?) +# exits (\d).*$", checked, scripts["sh"], flags=re.MULTILINE)
    try:
        done = subprocess.run(["bash", "-exo", "pipefail", "-c", script], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        exec(compile(scripts["python"], page, "exec"), {})
    finally:
        if page in WITH_OWN_SANDBOX:
            called("sandbox", "down")


def test_the_generated_reference_is_up_to_date():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()
    assert [path.name for path, text in pages.items() if path.read_text() != text] == [], "run `make docs`"


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), flags=re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
