"""Matrix stress in which every product is checked. It is also the load of the power test.

A batch is mostly products of random operands, which run hottest; each one's digest must equal the first of its kind.
A fault that repeats itself would pass that. So the batch ends with a product whose exact answer the host knows, and
the digests go into the record, to be compared with other GPUs'.
"""

import numpy as np

from gpuwb.devices.formats import Format
from gpuwb.devices.protocol import Device, DeviceError
from gpuwb.model.names import digest
from gpuwb.model.recipes.actions import Precision
from gpuwb.model.results.records import Evidence, StopReason
from gpuwb.stress.known_answers import period_of
from gpuwb.stress.ledger import Example, Page, WordCheck
from gpuwb.stress.products import FIXED_INPUTS, KNOWN_ANSWER, OTHER_SHAPE, Inputs, Products, inputs_of
from gpuwb.stress.session import Session

_MOST_PLACES = 6
# Part of the digests' key. Raise it with any change to the inputs, or old records would witness against new ones.
_INPUTS_VERSION = 2


def run_gemm(session: Session) -> Evidence:
    device, precision = session.device, session.action.product_precision
    if not device.supports(precision):
        raise DeviceError(StopReason.UNSUPPORTED, f"this device has no {precision}")
    side = _side_that_fits(device, precision, session.action.size)
    memory = WordCheck(device)
    products = Products(session, precision, side)
    # A stuck cell spoils a random operand in the same way every time, which no digest of this GPU's would show.
    if not memory.are_intact(products.buffers):
        return memory.evidence({"wrong_words": memory.wrong})
    products.load()
    findings = _Findings(device.formats[precision], side)
    findings.take_copy(products.prove_checks())
    rates = session.sustain(
        products.enqueue,
        lambda batch: findings.take(inputs_of(batch), products.ledger.read(batch)),
        least_batches=FIXED_INPUTS,
    )
    return Evidence(
        rounds=findings.products,
        wrong=findings.wrong_products,
        wrong_places=tuple(findings.places),
        wrong_digest=findings.wrong_digest,
        digest=digest(repr(findings.fixed), 16),
        digest_key=f"v{_INPUTS_VERSION} {precision} {side} {device.arithmetic(precision)}",
        digests=tuple(findings.groups),
        seed=session.seed,
        values=rates | {"matrix_side": side},
    )


def _side_that_fits(device: Device, precision: Precision, wanted: int | None) -> int:
    layout, side = device.formats[precision], device.matrix_side(precision, wanted)

    def bytes_for(side: int) -> int:
        rows = side + len(layout.bands) * period_of(side)
        return rows * side * (2 * layout.operand.size + layout.product.size)

    # A tenth is left for the library's workspace.
    while not wanted and side > 256 and bytes_for(side) > 0.9 * device.free_and_total_bytes()[0]:
        side //= 2
    return side


class _Findings:
    def __init__(self, layout: Format, side: int) -> None:
        self._layout, self._side = layout, side
        # For each fixed set of inputs, the digests of its first batch.
        self.fixed: dict[int, list[int]] = {}
        # One digest for the first new set of inputs, one for the next two, and so on: a faster GPU only has more.
        self.groups: list[str] = []
        self._open_group = ""
        self.products = 0
        self.wrong_products = 0
        self.places: list[str] = []
        self.wrong_digest = ""

    def take_copy(self, page: Page) -> None:
        """The check of a known answer that was only copied into place."""
        if page.wrong:
            self.wrong_products += 1
            self.wrong_digest = f"copy/{page.digests[0]:016x}"
            self.places.append(f"a plain copy of the known answer differs: {self._describe(page.examples[0])}")

    def take(self, inputs: Inputs, page: Page) -> bool:
        *random_digests, exact_digest = page.digests
        squares = len(page.digests) + OTHER_SHAPE[0]
        firsts = [*random_digests[:2], random_digests[squares]]
        if inputs.is_fixed:
            firsts = self.fixed.setdefault(inputs.number, firsts)
        else:
            self._add_to_group(inputs.number, firsts)
        if page.wrong:
            where = "; ".join(map(self._describe, page.examples[:2]))
            elements = "1 wrong element" if page.wrong == 1 else f"{page.wrong} wrong elements"
            self._note(len(page.digests) + KNOWN_ANSWER, exact_digest, f"has a known answer and {elements}: {where}")
        for number, got in enumerate(random_digests):
            if page.not_finite[number]:
                self._note(number, got, "holds a NaN or an infinity")
            elif got != firsts[number % 2 if number < squares else 2]:
                self._note(number, got, "differs from the first product of the same operands")
            elif number == 1 and got == firsts[0]:
                self._note(number, got, "is the stale output of the product before it")
        self.products += len(page.digests)
        return not self.wrong_products

    def _add_to_group(self, number: int, firsts: list[int]) -> None:
        self._open_group = digest(f"{self._open_group}{firsts}", 8)
        if (number + 2).bit_count() == 1:
            self.groups.append(self._open_group)
            self._open_group = ""

    def _note(self, number: int, got: int, what: str) -> None:
        self.wrong_products += 1
        self.wrong_digest = self.wrong_digest or f"{self.products + number}/{got:016x}"
        if len(self.places) < _MOST_PLACES:
            self.places.append(f"product {self.products + number + 1} {what}")

    def _describe(self, example: Example) -> str:
        element = self._layout.product
        got, expected = element.decode(np.array([example.got, example.expected], f"u{element.size}")).tolist()
        row, column = divmod(example.place, self._side)
        return f"element [{row}, {column}] is {got}, expected {expected}"
