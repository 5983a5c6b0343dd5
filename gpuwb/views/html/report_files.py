"""Where a report is written."""

import json
import os
import tempfile
from pathlib import Path

from gpuwb.errors import UsageError
from gpuwb.files.places import home


def report_path(chosen: str | Path | None, name: str, suffix: str = ".html") -> Path:
    """Where a report goes: the given file or folder; else ./reports, as in a checkout; else under GPUWB_HOME."""
    if chosen is None:
        path = (Path("reports") if Path("reports").is_dir() else home() / "reports") / f"{name}{suffix}"
    else:
        path = Path(chosen).expanduser()
        path = path / f"{name}{suffix}" if path.is_dir() or str(chosen).endswith(os.sep) else path
        # The end of week.2030-01-31 is no extension. A path that exists may be a device or a pipe.
        path = (
            path
            if path.suffix[1:].isalpha() or (path.exists() and not path.is_file())
            else path.with_name(path.name + suffix)
        )
    if path.suffix == ".ipynb" or (suffix == ".html" and _is_someones_notebook(path.with_suffix(".ipynb"))):
        raise UsageError(f"the report {path} would overwrite a notebook: let its name end in {suffix}, elsewhere")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path.parent):
            return path.absolute()
    except OSError as error:
        raise UsageError(f"cannot write the report {path}: {error.strerror}") from error


def _is_someones_notebook(path: Path) -> bool:
    """The executed notebook lands beside its report, and may replace only an earlier one."""
    try:
        return "papermill" not in json.loads(path.read_bytes())["metadata"]
    except OSError:
        return False
    except (ValueError, LookupError, TypeError):
        return True
