"""What a sandbox's supervisor can be asked, and how: one line of JSON each way, over a private socket."""

import socket

import msgspec
from msgspec import Struct

from gpuwb.errors import GpuwbError, UsageError
from gpuwb.model.gpus.simulated import Fault
from gpuwb.sandbox.fleet import FleetNode
from gpuwb.sandbox.layout import Layout, socket_address


class AddNodes(Struct, tag=True):
    nodes: list[FleetNode]


class RemoveNode(Struct, tag=True):
    node: str


class SetFault(Struct, tag=True):
    node: str
    gpu: int
    fault: Fault | None


class SetHealth(Struct, tag=True):
    node: str
    gpu: int
    healthy: bool


class RejoinNode(Struct, tag=True):
    node: str


class RebootNode(Struct, tag=True):
    node: str


class SwapGpus(Struct, tag=True):
    node: str
    gpu: int
    other_node: str
    other_gpu: int


class ReplaceGpu(Struct, tag=True):
    node: str
    gpu: int


class ListGpus(Struct, tag=True):
    node: str


class FindPid(Struct, tag=True):
    namespace: str
    pod: str


class RestartApiServer(Struct, tag=True):
    down_s: float


class AwaitControllers(Struct, tag=True):
    pass


_Repair = RejoinNode | RebootNode | SwapGpus | ReplaceGpu
Request = (
    AddNodes | RemoveNode | SetFault | SetHealth | _Repair | ListGpus | FindPid | RestartApiServer | AwaitControllers
)


class Reply(Struct):
    value: object = None
    error: str | None = None
    is_usage_error: bool = False


def is_listening(layout: Layout) -> bool:
    try:
        _connect(layout).close()
    except OSError:
        return False
    return True


def ask(layout: Layout, request: Request) -> object:
    try:
        with _connect(layout) as connection:
            connection.sendall(msgspec.json.encode(request) + b"\n")
            with connection.makefile("rb") as stream:
                reply = msgspec.json.decode(stream.readline(), type=Reply)
    except (OSError, msgspec.DecodeError) as error:
        raise GpuwbError(f"the sandbox does not answer; {layout.log_ending('supervisor')}") from error
    if reply.error is not None:
        raise (UsageError if reply.is_usage_error else GpuwbError)(reply.error)
    return reply.value


def _connect(layout: Layout) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as connection, socket_address(layout.control_socket) as address:
        connection.connect(address)
        return connection.dup()
