"""Label changes as kubectl spells them."""

from collections.abc import Iterable

from gpuwb.errors import UsageError


def parse_labels(words: Iterable[str], hint: str = "") -> dict[str, str | None]:
    """None removes a label."""
    labels: dict[str, str | None] = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals and not key.endswith("-"):
            raise UsageError(f"{word!r} is neither KEY=VALUE, which sets a label, nor KEY-, which removes one{hint}")
        labels |= {key: value} if equals else {key.removesuffix("-"): None}
    return labels
