"""The child process that reads the drivers' counters. It prints the GPUs, or why there is none."""

import msgspec

from gpuwb.devices.drivers import find_gpus

if __name__ == "__main__":
    # On a line of its own, after whatever a driver's library has printed.
    print(f"\n{msgspec.json.encode(find_gpus()).decode()}")
