"""The link to the host: checked copies to pinned memory and back."""

from gpuwb.devices.protocol import DeviceError
from gpuwb.model.results.records import Evidence, StopReason
from gpuwb.stress.ledger import WordCheck
from gpuwb.stress.relay import Leg, relay, transfer_bytes
from gpuwb.stress.session import Session


def run_pcie(session: Session) -> Evidence:
    device, size = session.device, transfer_bytes(session.device)
    if not device.has_host_link:
        raise DeviceError(StopReason.UNSUPPORTED, "this device has no link to a host")
    check = WordCheck(device)
    legs = [
        Leg(device.allocate(size, pinned=True), "device_to_host_rate"),
        Leg(device.allocate(size), "host_to_device_rate"),
    ]
    return check.evidence(relay(session, check, device.allocate(size), legs))
