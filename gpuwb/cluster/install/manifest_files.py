"""Reading someone's manifest and writing it back, so that kubectl reads every value as it did before."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from gpuwb.errors import UsageError
from gpuwb.files.reading import objects_in, parse_documents, read_text

# Text that kubectl would take for a truth value or a number, though PyYAML would not.
_NEEDS_QUOTES = re.compile(r"[yYnN]|[-+]?(0o[0-7_]+|[\d._]+([eE][-+]?\d+)?)")
_YAML_1_1 = yaml.SafeLoader("")
_TAG = "tag:yaml.org,2002:"
_CONSTRUCTORS = {
    f"{_TAG}null": _YAML_1_1.construct_yaml_null,
    f"{_TAG}bool": _YAML_1_1.construct_yaml_bool,
    f"{_TAG}int": _YAML_1_1.construct_yaml_int,
    f"{_TAG}float": _YAML_1_1.construct_yaml_float,
}
_JSON_EXPONENT = re.compile(r"-?[0-9]+(\.[0-9]+)?[eE][-+]?[0-9]+")
_LONGEST_NUMBER = 100


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = "|" if "\n" in text else '"' if _NEEDS_QUOTES.fullmatch(text) else None
        return self.represent_scalar(f"{_TAG}str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def read_manifest(path: str | Path) -> list[dict[str, Any]]:
    """Its objects, which share no part: an alias becomes a copy, so that one can be changed alone."""
    documents = parse_documents(read_text(path), str(path), _as_kubectl_reads)
    objects: list[dict[str, Any]] = json.loads(json.dumps(objects_in(documents, str(path))))
    if not objects or not all(isinstance(item.get("kind"), str) for item in objects):
        raise UsageError(f"{path} is not a Kubernetes manifest: each of its documents must be an object with a `kind`")
    return objects


def as_yaml(objects: list[dict[str, Any]]) -> str:
    text: str = yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=120, allow_unicode=True)
    return text


def _as_kubectl_reads(text: str) -> Any:
    """Unlike gpuwb's own files, a manifest means 0644 and `yes` as YAML 1.1 does. Dates and 12:30 are text."""
    if ":" in text or len(text) > _LONGEST_NUMBER:
        return text
    tag = _YAML_1_1.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
    if _JSON_EXPONENT.fullmatch(text):
        tag = f"{_TAG}float"
    try:
        value = _CONSTRUCTORS[tag](yaml.ScalarNode(tag, text)) if tag in _CONSTRUCTORS else text
    except ValueError:
        # 0x_ has the form of a number, and no digit.
        return text
    # kubectl sends 2.0 as 2.
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
