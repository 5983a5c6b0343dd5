"""Reading the kernel's files about a PCI device. Any file may be absent, which leaves its value unknown."""

import re
from pathlib import Path

from msgspec.structs import replace

from gpuwb.files.places import pod_path
from gpuwb.model.results.records import Link

_GENERATIONS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}


def with_uplink(link: Link, card: Path) -> Link:
    """Adds the narrowest hop above the card's own link, whose other end is its parent."""
    ports = card.resolve().parents[1:]
    hops = [(generation(port / "current_link_speed"), lanes(port / "current_link_width")) for port in ports]
    known = [(speed, width) for speed, width in hops if speed and width]
    # Each generation about doubles a lane's rate.
    speed, width = min(known, key=lambda hop: hop[1] << hop[0]) if known else (None, None)
    return replace(link, uplink_generation=speed, uplink_width=width)


def count_alike(pci: str) -> int:
    """How many devices of this one's kind the machine has. A container sees them all here, granted or not."""

    def kind(device: Path) -> tuple[str, str]:
        return text(device / "vendor"), text(device / "device")

    devices = pod_path("/sys/bus/pci/devices")
    own = kind(devices / pci)
    return sum(kind(other) == own for other in devices.glob("*")) if all(own) else 0


def lanes(path: Path) -> int | None:
    """The kernel gives 0 or 255 for a width that it does not know."""
    count = integer(path)
    return count if count and count <= 32 else None


def generation(path: Path) -> int | None:
    speed = re.match(r"\d+(\.\d+)?", text(path))
    return _GENERATIONS.get(float(speed[0])) if speed else None


def integer(path: Path) -> int | None:
    digits = text(path)
    return int(digits) if digits.isdecimal() else None


def text(path: Path) -> str:
    return content(path).decode(errors="replace").strip()


def content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
