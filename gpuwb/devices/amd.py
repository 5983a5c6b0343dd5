"""AMD GPUs through the kernel's kfd and amdgpu files. Any file may be absent, which leaves its field unknown."""

import os
import platform
import re
from pathlib import Path
from typing import NamedTuple

from gpuwb.devices import sysfs
from gpuwb.devices.amd_metrics import read_metrics
from gpuwb.devices.sensors import AbsentSensors, DiscoveredGpu, Sensors, use_of
from gpuwb.files.places import pod_path
from gpuwb.model.results.records import Counters, Gpu, Link, Sample

_KFD = "/sys/devices/virtual/kfd/kfd"
_GRAPHICS_VENDOR = "0x1002"
# The driver's own share of an idle card's memory, with room to spare.
_IDLE_BYTES = 512 << 20
# A virtual function cannot read the product's name.
_MODELS_BY_PCI_ID = {
    "0x74a1": "AMD Instinct MI300X",
    "0x74b5": "AMD Instinct MI300X VF",
    "0x74a5": "AMD Instinct MI325X",
    "0x75a3": "AMD Instinct MI355X",
}
_SENSORS_BY_PREFERENCE = ("junction", "edge")


class _Node(NamedTuple):
    kfd_id: str
    unique_id: int
    pci: str
    folder: Path


def find_gpus() -> list[DiscoveredGpu]:
    """In ROCr's order, which its variables count in. A GPU's index follows the PCI addresses."""
    nodes = _nodes()
    by_address = sorted(nodes, key=lambda node: node.pci)
    return [
        DiscoveredGpu(
            gpu=_identify(node, by_address.index(node), nodes),
            in_use=use_of(_used_bytes(node, nodes), _IDLE_BYTES),
            counters=AmdSensors(node.folder).counters(),
        )
        for node in nodes
    ]


def rocr_selector(gpu: Gpu) -> str:
    """How ROCR_VISIBLE_DEVICES names a GPU: by its id, or by its place when the id is zero or shared."""
    if re.fullmatch(r"GPU-[0-9a-f]{16}", gpu.uuid or ""):
        return gpu.uuid or ""
    return next((str(place) for place, node in enumerate(_nodes()) if node.kfd_id == gpu.kfd_id), "")


def open_sensors(gpu: Gpu) -> Sensors:
    folder = next((node.folder for node in _nodes() if node.kfd_id == gpu.kfd_id), None)
    return AmdSensors(folder) if folder else AbsentSensors("the kernel no longer lists this GPU")


class AmdSensors:
    def __init__(self, folder: Path) -> None:
        self._folder, self._hwmon = folder, _hwmon(folder)
        # A block that never answers must not blind the test to errors in memory, whose block is umc.
        self._mute_blocks = {name for name, text in _ras_texts(folder).items() if not text} - {"umc"}

    def sample(self, elapsed_s: float) -> Sample:
        temperatures, slowdown = self._temperatures()
        microwatts = sysfs.integer(self._hwmon / "power1_average") or sysfs.integer(self._hwmon / "power1_input")
        clock = re.search(r"(\d+)\s*mhz\s*\*", sysfs.text(self._folder / "pp_dpm_sclk"), re.IGNORECASE)
        return Sample(
            elapsed_s,
            next((temperatures[label] for label in _SENSORS_BY_PREFERENCE if label in temperatures), None),
            microwatts / 1e6 if microwatts else None,
            int(clock[1]) if clock else None,
            slowdown,
        )

    def counters(self) -> Counters:
        blocks = self._ras_blocks()
        links = blocks.get("xgmi_wafl", "")
        # Each line ends in R for a page that is retired, P for one that waits, and F for one that could not be.
        bad_pages = self._folder / "ras/gpu_vram_bad_pages"
        states = re.findall(r":\s*([RPF])\s*$", sysfs.text(bad_pages), re.MULTILINE) if bad_pages.exists() else None
        values = {
            "corrected_errors": _sum_of("ce", "\n".join(blocks.values())),
            # A deferred error is an uncorrectable one whose data nothing has used yet.
            "uncorrectable_errors": _sum_of("ue|de", "\n".join(blocks.values())),
            "retired_pages": None if states is None else len(states),
            "pcie_replays": sysfs.integer(self._folder / "pcie_replay_count"),
            "nvlink_errors": _sum_of("ue", links),
        }
        metrics = read_metrics(sysfs.content(self._folder / "gpu_metrics"))
        # The file is there only on a card that has ECC. Bit 0 of the mask is the memory controller's.
        features = re.search(r"feature mask: (0x[0-9a-f]+)", sysfs.text(self._folder / "ras/features"))
        return Counters(
            corrected_errors=values["corrected_errors"],
            uncorrectable_errors=values["uncorrectable_errors"],
            retired_pages=values["retired_pages"],
            repair_pending=None if states is None else "P" in states,
            remap_failed=None if states is None else "F" in states,
            pcie_replays=values["pcie_replays"],
            nvlink_errors=values["nvlink_errors"],
            nvlinks_up=metrics.links_up,
            nvlinks_down=metrics.links_down,
            ecc_off=bool(features and not int(features[1], 16) & 1 and "Instinct" in _model(self._folder)),
            throttle_ticks=metrics.throttle_ticks,
            unread={name: "amdgpu does not report it" for name, value in values.items() if value is None},
        )

    def link(self) -> Link:
        # A card can hold a PCIe switch, behind which the GPU's own link is always at its best.
        edge = self._folder.resolve()
        while sysfs.text(edge.parent / "vendor") == _GRAPHICS_VENDOR:
            edge = edge.parent
        # Unlike NVML's, the card's maximum takes no account of the port above it.
        ends = (edge, edge.parent)
        link = Link(
            generation=sysfs.generation(edge / "current_link_speed"),
            width=sysfs.lanes(edge / "current_link_width"),
            max_generation=min(filter(None, (sysfs.generation(end / "max_link_speed") for end in ends)), default=None),
            max_width=min(filter(None, (sysfs.lanes(end / "max_link_width") for end in ends)), default=None),
        )
        return sysfs.with_uplink(link, edge)

    def _ras_blocks(self) -> dict[str, str]:
        blocks = {name: text for name, text in _ras_texts(self._folder).items() if name not in self._mute_blocks}
        # A sum that lacks a block would make that block's old errors look new at the next reading.
        return blocks if all(_sum_of("ue", text) is not None for text in blocks.values()) else {}

    def _temperatures(self) -> tuple[dict[str, float], tuple[str, ...] | None]:
        """sysfs gives no reason for a slowdown, but a card slows itself at a sensor's critical temperature."""
        temperatures, too_hot = {}, []
        for label in self._hwmon.glob("temp*_label"):
            reading, critical = (
                sysfs.integer(label.with_name(label.name.replace("label", end))) for end in ("input", "crit")
            )
            if reading:
                temperatures[sysfs.text(label)] = reading / 1000
            if reading and critical:
                too_hot.append(reading >= critical)
        return temperatures, (("thermal",) if any(too_hot) else ()) if too_hot else None


def _nodes() -> list[_Node]:
    """In ROCr's order. A processor has the id 0, and a GPU that this container was not given cannot be read."""
    nodes = []
    for folder in sorted(pod_path(_KFD).glob("topology/nodes/[0-9]*"), key=lambda folder: int(folder.name)):
        kfd_id = sysfs.integer(folder / "gpu_id")
        facts = {
            name: int(value) for name, value in re.findall(r"^(\w+) (\d+)$", sysfs.text(folder / "properties"), re.M)
        }
        if kfd_id and "location_id" in facts and "drm_render_minor" in facts:
            place = facts["location_id"]
            card = f"{facts.get('domain', 0):04x}:{place >> 8 & 255:02x}:{place >> 3 & 31:02x}"
            device = pod_path(f"/sys/class/drm/renderD{facts['drm_render_minor']}/device")
            # Each partition after the first is a platform device, with none of the card's files.
            if device.resolve().name.startswith("amdgpu_xcp"):
                device = pod_path(f"/sys/bus/pci/devices/{card}.0")
            # A partition's number is in place of the function, or in the top bits.
            nodes.append(_Node(str(kfd_id), facts.get("unique_id", 0), f"{card}.{(place | place >> 28) & 7}", device))
    return nodes


def _is_partition(node: _Node, nodes: list[_Node]) -> bool:
    shares_id = node.unique_id != 0 and sum(other.unique_id == node.unique_id for other in nodes) > 1
    return shares_id or sysfs.text(node.folder / "current_compute_partition") not in ("", "SPX")


def _used_bytes(node: _Node, nodes: list[_Node]) -> int | None:
    if not _is_partition(node, nodes):
        return sysfs.integer(node.folder / "mem_info_vram_used")
    # The card's figure would count the tenants of its other partitions.
    return sum(sysfs.integer(path) or 0 for path in pod_path(_KFD).glob(f"proc/*/vram_{node.kfd_id}"))


def _identify(node: _Node, index: int, nodes: list[_Node]) -> Gpu:
    is_partition = _is_partition(node, nodes)
    if node.unique_id:
        uuid = f"GPU-{node.unique_id:016x}" + (f"-{node.pci[-1]}" if is_partition else "")
    else:
        uuid = f"AMD-{os.environ.get('NODE_NAME') or platform.node()}-{node.pci}"
    model = _model(node.folder)
    microwatts, default = (sysfs.integer(_hwmon(node.folder) / name) for name in ("power1_cap", "power1_cap_default"))
    return Gpu(
        uuid=uuid,
        index=index,
        vendor="amd",
        # The suffix keeps the whole card's speed limits off a part of it.
        model=f"{model} (partition)" if is_partition else model,
        pci=node.pci,
        serial=sysfs.text(node.folder / "serial_number") or None,
        kfd_id=node.kfd_id,
        memory_bytes=None if is_partition else sysfs.integer(node.folder / "mem_info_vram_total"),
        driver=sysfs.text(pod_path("/sys/module/amdgpu/version")) or None,
        vbios=sysfs.text(node.folder / "vbios_version") or None,
        power_limit_w=microwatts / 1e6 if microwatts and not is_partition else None,
        default_power_limit_w=default / 1e6 if default and not is_partition else None,
    )


def _model(folder: Path) -> str:
    pci_id = sysfs.text(folder / "device")
    return sysfs.text(folder / "product_name") or _MODELS_BY_PCI_ID.get(pci_id) or f"AMD device {pci_id}".strip()


def _ras_texts(folder: Path) -> dict[str, str]:
    """Each block's counts. An MI300 can have them as aca_umc and so on, in place of umc_err_count."""
    paths = [*folder.glob("ras/aca_*"), *folder.glob("ras/*_err_count")]
    return {path.name.removeprefix("aca_").removesuffix("_err_count"): sysfs.text(path) for path in paths}


def _hwmon(folder: Path) -> Path:
    return min(folder.glob("hwmon/hwmon*"), default=folder / "hwmon")


def _sum_of(name: str, text: str) -> int | None:
    counts = re.findall(rf"^(?:{name}): (\d+)", text, re.MULTILINE)
    return sum(map(int, counts)) if counts else None
