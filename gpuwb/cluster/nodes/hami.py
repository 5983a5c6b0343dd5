"""HAMi advertises each card many times, and lists the real ones in an annotation."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpuwb.model.recipes.limits import model_from_label

_REGISTER = "hami.io/node-nvidia-register"
# JSON since 2.8, and `UUID,count,MiB,cores,type,...:` before.
# `kubectl describe` cuts either short, so they are searched and not parsed.
_SHARES = re.compile(r'(?:"count":\s*|GPU-[\w-]{1,60},)([1-9][0-9]{0,3})[,}\s]')
_TYPE = re.compile(r'(?:"type":\s*"|GPU-[\w-]{1,60}(?:,[0-9]+){3},)(?:NVIDIA-)?([^",]+)[",]')


class HamiCards(NamedTuple):
    gpus: int
    replicas: int
    model: str | None


def hami_cards(annotations: Mapping[str, str], advertised: int) -> HamiCards | None:
    """None also where the annotation has outlived HAMi, and the node advertises whole cards again."""
    register = annotations.get(_REGISTER, "")
    shares = [int(count) for count in _SHARES.findall(register)]
    if not shares or max(shares) == 1 or 0 < advertised < min(shares) or advertised == len(shares):
        return None
    kind = _TYPE.search(register)
    count = len(shares) if sum(shares) >= advertised else max(len(shares), advertised // max(shares))
    return HamiCards(count, max(shares), kind and (model_from_label(kind[1]) or kind[1]))
