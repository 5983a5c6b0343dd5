"""The child process that asks the drivers what GPUs there are. It prints them, or why there is none."""

import msgspec

from gpuwb.devices.drivers import find_gpus
from gpuwb.runner.engine.lifeline import die_with_parent, private_stdout

if __name__ == "__main__":
    die_with_parent()
    with private_stdout() as pipe:
        pipe.write(msgspec.json.encode(find_gpus()) + b"\n")
