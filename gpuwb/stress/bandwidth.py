"""Memory bandwidth: checked copies between two buffers far larger than the cache."""

from gpuwb.model.results.records import Evidence
from gpuwb.stress.ledger import WordCheck
from gpuwb.stress.relay import Leg, relay
from gpuwb.stress.session import Session


def run_bandwidth(session: Session) -> Evidence:
    device = session.device
    check = WordCheck(device)
    size = min(device.sizes.block_bytes, device.free_and_total_bytes()[0] // 3) & -16
    one, other = device.allocate(size), device.allocate(size)
    # A copy reads and writes each byte. The route ends in the buffer that was not filled.
    legs = [Leg(target, "copy_rate", traffic=2) for target in (other, one, other, one, other)]
    return check.evidence(relay(session, check, one, legs))
