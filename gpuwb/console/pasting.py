"""Health from text that is pasted or uploaded. Nothing is asked of the cluster."""

import io
from collections.abc import Callable

import ipywidgets as widgets

from gpuwb.console import parts
from gpuwb.console.state import ConsoleState
from gpuwb.errors import UsageError
from gpuwb.files.reading import Stream

_HINT = "dmesg, nvidia-smi -q, dcgmi diag, amd-smi metric, ibstat, kubectl describe node…"
_LIMIT = "Jupyter takes uploads of up to 10 MB. For a larger file, use `gpuwb health --from FILE`."


class Pasting:
    def __init__(self, state: ConsoleState, show: Callable[[list[Stream]], None]) -> None:
        self._show = show
        self._text = widgets.Textarea(placeholder=_HINT, rows=8).add_class("paste")
        self._upload = widgets.FileUpload(description="Upload files", multiple=True, tooltip=_LIMIT)
        buttons = parts.line(state.button("Diagnose the text", self._read_text, "primary"), self._upload)
        self.widget = widgets.Accordion([parts.column(self._text, buttons)], titles=["Paste or upload a log or report"])
        state.watch(self._read_uploads, self._upload)

    def _read_text(self) -> None:
        if not self._text.value.strip():
            raise UsageError("paste a log, or the output of a GPU tool, into the box first")
        self._show([_stream("the pasted text", self._text.value.encode(errors="replace"))])

    def _read_uploads(self) -> None:
        if self._upload.value:
            self._show([_stream(file["name"], bytes(file["content"])) for file in self._upload.value])


def _stream(name: str, content: bytes) -> Stream:
    return Stream(name, io.BufferedReader(io.BytesIO(content)))
