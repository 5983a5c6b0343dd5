"""Reading and arranging the health of sandbox nodes."""

from gpuwb.cluster.client.api import NODES, PODS
from gpuwb.cluster.client.objects import Node, Pod
from gpuwb.cluster.nodes.inventory import describe
from gpuwb.health.fleet import FleetReader, Sources


def inputs(api, *names):
    return [describe(api.get(NODES.path(name=name), Node)) for name in names], api.items(PODS.path(), Pod)


def health_of(sandbox, name, **sources):
    return FleetReader(sandbox.api, Sources(**sources)).read(*inputs(sandbox.api, name))[0]


def states(health):
    return [gpu.state for gpu in health.gpus]


def set_status(sandbox, name, **status):
    sandbox.api.patch(NODES.path(name=name, subresource="status"), {"status": status})
