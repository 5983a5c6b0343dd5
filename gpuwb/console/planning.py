"""The page on which a test is set up, planned and confirmed."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from gpuwb.console import commands, parts
from gpuwb.console.picker import Picker
from gpuwb.console.settings import Settings
from gpuwb.console.state import ConsoleState
from gpuwb.errors import UsageError
from gpuwb.views.html.blocks import Block, Html
from gpuwb.views.html.rendering import count, render
from gpuwb.views.html.tables import Table
from gpuwb.views.pages.sections import first_warnings
from gpuwb.workbench.handles.campaigns import Plan
from gpuwb.workbench.options.frames import rows_of

_SHOWN = {"node": "Node", "action": "Action", "recipe": "Recipe", "gpus": "GPUs", "model": "Model", "reason": "Reason"}


class Planning:
    def __init__(self, state: ConsoleState, picker: Picker, start: Callable[[Plan], None]) -> None:
        self._state, self._picker, self._start = state, picker, start
        self._connection = commands.connection(state.connection)
        self._target, self._commands = widgets.HTML(), widgets.HTML()
        self._confirmation = parts.Confirmation(state)
        self._plan = state.button("Show the plan", self._make_plan, "primary")
        self._settings = Settings(state, self._edited)
        self.widget = parts.column(
            self._target, self._settings.widget, parts.line(self._plan), self._confirmation.widget, self._commands
        )
        picker.on_change(self._repick)
        self._repick()

    def _repick(self) -> None:
        sentence = self._picker.sentence if self._state.connection.remote else "This machine"
        self._target.value = parts.paragraph(sentence or "No node is picked. Pick some under Fleet.", "question")
        self._plan.disabled = not sentence
        self._settings.offer_gpus(max((row["gpus"] or 0 for row in self._picker.picked), default=0))

    def _options(self) -> dict[str, Any]:
        return self._settings.options() | (self._picker.scope() if self._state.connection.remote else {})

    def _edited(self) -> None:
        self._confirmation.withdraw()
        try:
            options = self._options()
        except UsageError as error:
            # Half-typed text is no cause for a notice that has to be dismissed.
            self._commands.value = parts.paragraph(str(error), "problem")
            return
        call = commands.library_call(self._connection, options)
        command = commands.papermill_command(self._connection, options)
        self._commands.value = (
            "" if self._plan.disabled else render("console_commands.html", call=call, command=command)
        )

    def _make_plan(self) -> None:
        options = self._options()
        cordoned = [row for row in self._picker.picked if row["cordoned"] and "nodes" in options]
        by_name = f"Cordoned, but tested because they were picked by name: {count(len(cordoned), 'node')}."
        notices = [by_name] if cordoned else []
        notices += [f"Only these GPUs of each node: {', '.join(options['gpus'])}."] if "gpus" in options else []
        notices += ["Nodes that fail will be quarantined."] if "quarantine" in options else []
        self._confirmation.prepare(
            "Planning",
            lambda: self._state.workbench.plan(**options),
            lambda plan: ask_to_start(self._state, self._confirmation, plan, notices, self._start),
        )


def ask_to_start(
    state: ConsoleState, confirmation: parts.Confirmation, plan: Plan, notices: list[str], start: Callable[[Plan], None]
) -> None:
    rows = rows_of(plan.table())
    tested = sum(row["action"] != "skip" for row in rows)
    blocks: list[Block] = [Html(parts.paragraph(repr(plan)))]
    blocks += [Html(parts.paragraph(text, "caution")) for text in (*notices, *first_warnings(plan.warnings))]
    blocks.append(Table("plan", rows, (), _SHOWN, ["action"], when_empty="No node matches.", stacks=True))
    question = f"Test {count(tested, 'node')} on {state.where}?" if tested else "No node can be tested now."
    confirmation.ask(question, blocks, "Start the test", (lambda: start(plan)) if tested else None, "primary")
