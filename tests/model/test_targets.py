"""A pod that sees a whole node, tenants' GPUs too, chooses the sick one and no other."""

import pytest

from gpuwb.model.gpus.selection import Inventory, Target, select_gpus
from gpuwb.model.results.records import Gpu

# As on an A16, whose four GPUs have the serial number of their board.
BOARD = [Gpu(vendor="nvidia", index=n, uuid=f"GPU-{n}", pci=f"0000:0{n}:00.0", serial="132") for n in range(4)]
SICK = Gpu(index=1, uuid="GPU-1", serial="132")


def selection_of(visible, wanted):
    return select_gpus(visible, Inventory(count=4, granted=0, targets=(Target(gpu=wanted),)))


def test_a_serial_number_that_a_board_shares_puts_no_neighbour_under_test():
    assert list(selection_of(BOARD, SICK).reachable) == [1]


def test_no_neighbour_is_tested_in_place_of_a_gpu_that_is_gone():
    selection = selection_of([BOARD[0], *BOARD[2:]], SICK)
    assert (selection.reachable, [row.verdict for row in selection.unreachable]) == ({}, ["error"])


@pytest.mark.parametrize(
    ("seen", "wanted"),
    [
        (Gpu(vendor="amd", uuid="GPU-9f", serial="7"), Gpu(uuid="GPU-0a", serial="7")),
        (Gpu(vendor="nvidia", uuid="GPU-1", serial="7"), Gpu(serial="7")),
    ],
)
def test_a_serial_number_names_a_gpu_where_no_uuid_can(seen, wanted):
    assert list(selection_of([seen], wanted).reachable) == [0]
