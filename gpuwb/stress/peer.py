"""One row of the peer matrix: checked copies to each other GPU and back."""

from gpuwb.devices.protocol import DeviceError
from gpuwb.model.results.records import Evidence, PeerCopy, StopReason
from gpuwb.stress.ledger import WordCheck
from gpuwb.stress.relay import Leg, relay, transfer_bytes
from gpuwb.stress.session import Session


def run_peer(session: Session) -> Evidence:
    device, size = session.device, transfer_bytes(session.device)
    if not session.peers:
        raise DeviceError(StopReason.UNSUPPORTED, "the test has no other GPU to copy to")
    check = WordCheck(device)
    source, returned = device.allocate(size), device.allocate(size)
    # A bad cell of its own would otherwise cast doubt on a healthy peer.
    if not check.are_intact([source, returned]):
        return check.evidence({})
    row = []
    for number, peer in enumerate(session.peers):
        direct, wrong_before = device.reaches_directly(number), check.wrong
        legs = [Leg(device.allocate(size, peer=number), "out"), Leg(returned, "back")]
        rate = relay(session, check, source, legs, session.seconds / len(session.peers)).get("out")
        wrong = check.wrong - wrong_before
        row.append(
            PeerCopy(uuid=peer.uuid, index=peer.index, direct=direct, gb_s=rate and round(rate, 2), wrong_words=wrong)
        )
    # Wrong words stay with their pair: which end is at fault takes the whole matrix.
    return Evidence(rounds=check.rounds, peers=tuple(row))
