"""AMD's test-runner configuration (config.json), and which of its test cases apply to a node and a trigger."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from gpuwb.errors import UsageError, suggestion
from gpuwb.files.fields import build, fold, split_names, value_of
from gpuwb.files.reading import objects_in, only_object, parse_documents, read_documents
from gpuwb.model.results.cases import DEFAULT_RECIPE, Case, Trigger

CONFIG_KEY = "config.json"
DEFAULT_TIMEOUT_S = 600
MAX_CASES = 100
MAX_ITERATIONS = 100_000
MAX_TIMEOUT_S = 30 * 24 * 3600

_GLOBAL = "global"
_CATEGORY = "GPU_HEALTH_CHECK"
_TRIGGER_NAMES = {fold(name): trigger for trigger in Trigger for name in (trigger.value, trigger.name)}


class _TestCase(Struct, rename="pascal"):
    framework: Literal["RVS", "AGFHC"] = "RVS"
    recipe: str = ""
    iterations: Annotated[int, Meta(ge=1, le=MAX_ITERATIONS)] = 1
    stop_on_failure: bool = True
    timeout_seconds: Annotated[int, Meta(ge=1, le=MAX_TIMEOUT_S)] = DEFAULT_TIMEOUT_S
    device_ids: list[str] = field(default_factory=list, name="DeviceIDs")
    arguments: str = ""


class _LogsExport(Struct, rename="pascal"):
    provider: str = ""
    bucket_name: str = ""
    secret_name: str = ""


class _Block(Struct, rename="pascal"):
    test_cases: Annotated[list[_TestCase], Meta(max_length=MAX_CASES)] = []
    logs_export_config: list[_LogsExport] = []


class _Triggers(Struct, rename="upper"):
    auto_unhealthy_gpu_watch: _Block | None = None
    manual: _Block | None = None
    pre_start_job_check: _Block | None = None


class _Location(Struct, rename="pascal"):
    test_parameters: _Triggers | None = None


class _Category(Struct, rename="pascal"):
    test_location_trigger: dict[str, _Location] = {}


class _Categories(Struct, rename="upper"):
    gpu_health_check: _Category | None = None


class _File(Struct, rename="pascal"):
    test_config: _Categories | None = None


class Config(Struct, frozen=True):
    """A whole configuration. `warnings` name what was in the file and is not understood."""

    locations: dict[str, _Location]
    warnings: tuple[str, ...] = ()

    def cases(self, node: str | None, trigger: Trigger) -> tuple[Case, ...]:
        """Every test case of the node's block for this trigger; else of `global`; else the default."""
        block = self._block(node, trigger) or _Block([_TestCase()])
        return tuple(_as_case(case, trigger) for case in block.test_cases)

    def fallback(self, node: str | None, trigger: Trigger) -> list[str]:
        """A note when the configuration has nothing to say here, which is easily a mistake."""
        note = f"the configuration has no {trigger.value.upper()} test case that applies, so the default one is taken"
        return [] if self._block(node, trigger) else [note]

    def ignored(self, node: str | None, trigger: Trigger) -> list[str]:
        """Settings that apply here, are understood, and have no effect in gpuwb."""
        block = self._block(node, trigger) or _Block()
        # gpuwb always tests a node's GPUs at once, which is all that --parallel asks.
        arguments = {case.arguments for case in block.test_cases} - {"", "--parallel"}
        notes = [f"Arguments {text!r} are for AMD's own tools, and are ignored" for text in sorted(arguments)]
        if block.logs_export_config:
            notes.append("LogsExportConfig is ignored: results are kept as records in the cluster and in the history")
        return notes

    def _block(self, node: str | None, trigger: Trigger) -> _Block | None:
        for name in (node or _GLOBAL, _GLOBAL):
            location = self.locations.get(_location_name(name))
            block: _Block | None = getattr(location and location.test_parameters, trigger.value, None)
            if block and block.test_cases:
                return block
        return None


def parse_trigger(text: str) -> Trigger:
    if fold(text) not in _TRIGGER_NAMES:
        names = [trigger.value.upper() for trigger in Trigger]
        raise UsageError(f"{text!r} is not a trigger: choose {', '.join(names)}.{suggestion(text, names)}")
    return _TRIGGER_NAMES[fold(text)]


def read_config(path: str | Path) -> Config:
    """From config.json itself, or from a manifest that holds its ConfigMap."""
    source = str(path)
    objects = objects_in(read_documents(path), source)
    maps = [(item, held) for item in objects if (held := _held_config(item, source)) is not None]
    bare = [item for item in objects if value_of(item, "TestConfig", source) is not None]
    if len(maps) + len(bare) > 1:
        # The metrics exporter's ConfigMap has a config.json too.
        maps = [(item, held) for item, held in maps if "testconfig" in fold(held)]
    if len(maps) + len(bare) > 1:
        names = [value_of(value_of(item, "metadata", source), "name", source) for item, _ in maps]
        listed = ", ".join(map(str, [*names, *(["TestConfig"] * len(bare))][:10]))
        raise UsageError(f"{path} holds several test configurations ({listed}): keep one")
    if maps:
        held, source = maps[0][1], f"{path}, {CONFIG_KEY}"
        return parse_config(held, source) if isinstance(held, str) else _from_data(held, source)
    if bare or (len(objects) == 1 and value_of(objects[0], "kind", source) is None):
        return _from_data((bare or objects)[0], source)
    raise UsageError(f"{path} holds neither a TestConfig nor a ConfigMap with the key {CONFIG_KEY}")


def parse_config(text: str, source: str) -> Config:
    return _from_data(only_object(parse_documents(text, source), source), source)


def _held_config(manifest: dict[str, Any], source: str) -> Any:
    """None for what is no ConfigMap, or has no config.json. kubectl's YAML may be cut off before its `kind`."""
    if fold(value_of(manifest, "kind", source) or "ConfigMap") != "configmap":
        return None
    return value_of(value_of(manifest, "data", source), CONFIG_KEY, source)


def _from_data(data: Any, source: str) -> Config:
    warnings: list[str] = []
    place = f"{source}: config"
    categories = build(_File, data, place, warnings.append).test_config
    category = categories and categories.gpu_health_check
    if not category or not category.test_location_trigger:
        found = f" ({warnings[0].partition(place)[2].partition(': ')[2]})" if warnings else ""
        raise UsageError(f"{source} has no TestConfig.{_CATEGORY}.TestLocationTrigger with a block in it{found}")
    locations: dict[str, _Location] = {}
    for name, location in category.test_location_trigger.items():
        if _location_name(name) in locations:
            raise UsageError(f"{source}: the block {name!r} appears twice")
        locations[_location_name(name)] = location
    for name in () if _GLOBAL in locations else locations:
        if hint := suggestion(name, [_GLOBAL]):
            warnings.append(f"{source}: the block {name!r} applies only to a node of that name.{hint}")
    return Config(locations, tuple(warnings))


def _location_name(name: str) -> str:
    """Node names are lower-case, so no letter case can mean another node."""
    return name.strip().lower()


def _as_case(case: _TestCase, trigger: Trigger) -> Case:
    device_ids = split_names(case.device_ids)
    return Case(
        framework=case.framework,
        recipe=case.recipe.strip() or ("all_lvl1" if case.framework == "AGFHC" else DEFAULT_RECIPE),
        iterations=case.iterations,
        stop_on_failure=case.stop_on_failure,
        timeout_s=case.timeout_seconds,
        # The automatic trigger tests the GPU that turned unhealthy, whichever that is.
        device_ids=() if trigger is Trigger.AUTO else device_ids,
    )
