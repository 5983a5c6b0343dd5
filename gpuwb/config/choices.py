"""From what the administrator chose (a recipe, options, a configuration) to the cases that a node runs."""

import functools
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from gpuwb.config.amd import MAX_ITERATIONS, MAX_TIMEOUT_S, Config
from gpuwb.errors import UsageError
from gpuwb.model.recipes.recipe import Recipe, load_recipe, settle_timeout
from gpuwb.model.results.cases import Backend, Case, Trigger


class Choice(Struct, frozen=True, kw_only=True):
    """Whatever is set here overrides the configuration, in each of its test cases."""

    recipe: str | None = None
    iterations: int | None = None
    stop_on_failure: bool | None = None
    timeout_s: int | None = None
    device_ids: tuple[str, ...] | None = None
    config: Config | None = None
    trigger: Trigger = Trigger.MANUAL

    def __post_init__(self) -> None:
        for name, value, most in (
            ("iterations", self.iterations, MAX_ITERATIONS),
            ("timeout", self.timeout_s, MAX_TIMEOUT_S),
        ):
            if value is not None and not 1 <= value <= most:
                raise UsageError(f"{name} must be from 1 to {most}, not {value}")

    def cases(self, node: str) -> tuple[Case, ...]:
        cases = self.config.cases(node, self.trigger) if self.config else (Case(),)
        if self.recipe:
            named = tuple(case for case in cases if case.recipe.casefold() == self.recipe.casefold())
            cases = named or (replace(cases[0], recipe=self.recipe, framework="RVS"),)
        names = ("iterations", "stop_on_failure", "timeout_s", "device_ids")
        overrides: dict[str, Any] = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return tuple(replace(case, **overrides) for case in cases)

    def warnings(self, node: str) -> list[str]:
        if self.config is None:
            return []
        return [
            *self.config.warnings,
            *self.config.fallback(node, self.trigger),
            *self.config.ignored(node, self.trigger),
        ]


def case_resolver(device: Backend) -> Callable[[Case], tuple[Case, Recipe]]:
    """A function that finds a case's recipe and settles its timeout, once for each different case."""

    @functools.cache
    def resolve(case: Case) -> tuple[Case, Recipe]:
        if case.framework != "RVS":
            raise UsageError(
                f"the test case {case.recipe!r} is for {case.framework}, which is closed-source and gpuwb cannot run. "
                "Remove its Framework and name one of `gpuwb recipes`; `acceptance` is the nearest."
            )
        recipe = load_recipe(case.recipe)
        # An alias stays, for filters written against AMD's names; a file's path gives way to the name inside it.
        name = case.recipe if case.recipe in recipe.aliases else recipe.name
        return settle_timeout(replace(case, recipe=name), recipe, device), recipe

    return resolve
