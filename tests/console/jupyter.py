"""Real JupyterLab, started by `gpuwb lab` on loopback, with every file of Jupyter's in one folder."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.waiting import wait_for

PATIENCE_MS = 180_000
# So that cells out of view are in the page too.
_UNWINDOWED = {"notebook-extension/tracker": {"windowingMode": "none"}}
_FOLDERS = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
_FOLDERS += ("JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR")


@contextlib.contextmanager
def lab(folder, *arguments, settings=_UNWINDOWED):
    """Gives the command's process and what the server says of itself. It ends by SIGTERM."""
    places = {name: Path(folder) / "jupyter" / name for name in _FOLDERS}
    for name, values in settings.items():
        path = places["JUPYTERLAB_SETTINGS_DIR"] / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    # The search for language servers is most of the server's start-up.
    quiet = ["--no-browser", "--port=0", "--LanguageServerManager.autodetect=False"]
    log = Path(folder) / "lab.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "gpuwb", "lab", *quiet, *arguments],
            cwd=folder,
            env=os.environ | {name: str(path) for name, path in places.items()},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )

    def announced():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(ValueError, StopIteration):
            return json.loads(next(places["JUPYTER_RUNTIME_DIR"].glob("jpserver-*.json")).read_text())

    try:
        yield process, wait_for(announced, 240)
    finally:
        process.terminate()
        process.wait()


def run_all_cells(browser, server, path="", **options):
    """Returns the page, and the list into which its requests to any other host go."""
    page, outside = browser.new_page(**options), []
    page.set_default_timeout(PATIENCE_MS)
    page.route(
        lambda url: not url.startswith(server["url"]), lambda route: (outside.append(route.request.url), route.abort())
    )
    page.goto(f"{server['url']}{path}?token={server['token']}")
    page.get_by_text("| Idle").wait_for()
    page.locator(".jp-Notebook .jp-CodeCell").first.wait_for()
    page.get_by_role("menuitem", name="Run", exact=True).click()
    page.locator(".lm-Menu [data-command='runmenu:run-all']").click()
    return page, outside
