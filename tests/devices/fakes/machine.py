"""A machine for the `cuda` back end to find: the files behind the fake NVML, or AMD's sysfs."""

import json
import os
import uuid
from pathlib import Path

from gpuwb.files.places import POD_ROOT_VARIABLE

_SOUND_CARD = {
    "name": "NVIDIA Testcard",
    "serial": "1650000000001",
    "vbios": "96.00.00.00.01",
    "memory_total": 80 << 30,
    "memory_used": 1 << 20,
    "power_limit_mw": 700_000,
    "default_power_limit_mw": 700_000,
    "ecc": 1,
    "default_ecc": 1,
    "power_mw": 690_000,
    "temperature": 61,
    "clock": 1755,
    "clock_reasons": 0,
    "generation": 5,
    "max_generation": 5,
    "width": 16,
    "max_width": 16,
    **dict.fromkeys(("corrected", "uncorrected", "remapped", "remap_pending", "remap_failed", "replays"), 0),
}
_SOUND_AMD_CARD = {
    "product_name": "AMD Instinct Testcard",
    "serial_number": "692300000001",
    "mem_info_vram_total": 192 << 30,
    "mem_info_vram_used": 283 << 20,
    "pp_dpm_sclk": "0: 500Mhz\n1: 2100Mhz *",
    "pcie_replay_count": 0,
    "current_link_speed": "32.0 GT/s PCIe",
    "max_link_speed": "32.0 GT/s PCIe",
    "current_link_width": 16,
    "max_link_width": 16,
    "ras/umc_err_count": "ue: 0\nce: 7",
    "ras/gfx_err_count": "ue: 0\nce: 1",
    "ras/gpu_vram_bad_pages": "",
    "hwmon/hwmon4/temp2_label": "junction",
    "hwmon/hwmon4/temp2_input": 64_000,
    "hwmon/hwmon4/temp2_crit": 100_000,
    "hwmon/hwmon4/temp3_label": "mem",
    "hwmon/hwmon4/temp3_input": 0,
    "hwmon/hwmon4/power1_input": 741_000_000,
    "hwmon/hwmon4/power1_cap": 750_000_000,
    "hwmon/hwmon4/power1_cap_default": 750_000_000,
    "ras/features": "feature mask: 0x3ffff",
}


def write_files(folder, files):
    for name, value in files.items():
        if value is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(value if isinstance(value, bytes) else str(value).encode())


class FakeMachine:
    def __init__(self, fakes, folder, monkeypatch):
        self.folder, self._cards = folder, {}
        paths = [fakes, Path(__file__).parents[3], *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "LD_LIBRARY_PATH": fakes,
            "FAKE_LIBRARIES": fakes,
            "FAKE_MACHINE": folder,
            "FAKE_NVML": folder / "nvml",
            POD_ROOT_VARIABLE: folder,
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
            monkeypatch.delenv(name, raising=False)
        self.set_nvml(99, start="!9")

    def set_nvml(self, device, **answers):
        write_files(self.folder / "nvml" / str(device), answers)

    def add_nvidia(self, fault=None, *, capability=90, sms=4, under_load=None, **answers):
        """`answers` replace those of a sound card, and None is "not supported". `under_load` does so mid-action."""
        index = len(self._cards)
        # Zero bytes, at which CuPy's own UUID would be cut short.
        name = f"GPU-{uuid.UUID(int=0xAB << 120 | index + 2)}"
        self._add(name, fault, capability, sms, under_load)
        self.set_nvml(99, start=0, count=index + 1, driver="580.65.06")
        self.set_nvml(index, **_SOUND_CARD | {"uuid": name, "bus": 0x1A + index} | answers)
        return name

    def add_slice(self, place, **answers):
        name = f"MIG-{uuid.UUID(int=0xCD << 120 | place)}"
        self._add(name, None, 90, 4, None)
        self.set_nvml(100 + place, uuid=name, memory_total=10 << 30, **{"memory_used": 13 << 20} | answers)
        return name

    def add_amd(self, fault=None, *, unique_id=None, files=None, architecture="gfx942:sramecc+:xnack-"):
        index = len(self._cards)
        unique_id = 0x00C0FFEE00000000 + index if unique_id is None else unique_id
        self._add(f"GPU-{unique_id:016x}" if unique_id else str(index), fault, 90, 4, None, architecture)
        nodes = self.folder / "sys/devices/virtual/kfd/kfd/topology/nodes"
        facts = f"unique_id {unique_id}\ndomain 0\nlocation_id {0x1A + index << 8}\ndrm_render_minor {128 + index}\n"
        write_files(nodes / "0", {"gpu_id": 0, "properties": "cpu_cores_count 48\nlocation_id 0\ndrm_render_minor 0"})
        write_files(nodes / str(index + 9), {"gpu_id": 35824 + index, "properties": facts})
        write_files(self.folder / f"sys/class/drm/renderD{128 + index}/device", _SOUND_AMD_CARD | (files or {}))

    def calls(self, index):
        """What the workers of a GPU asked of the runtime and the libraries, as (call, process id)."""
        log = self.folder / f"calls-{index}"
        return [tuple(line.split()) for line in log.read_text().splitlines()] if log.exists() else []

    def _add(self, name, fault, capability, sms, under_load, architecture=None):
        index = len(self._cards)
        self._cards[name] = {
            "index": index,
            "pci": f"0000:{0x1A + index:02x}:00.0",
            "fault": fault,
            "capability": capability,
            "sms": sms,
            "architecture": architecture,
            "under_load": under_load or {},
        }
        (self.folder / "cards.json").write_text(json.dumps(self._cards))
