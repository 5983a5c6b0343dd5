name: units
description: >-
  Integer, FMA and special-function units, shared memory, shuffles, atomics and L2, on every SM. Names the unit and the SM.
actions:
  - {kind: units, seconds: 30}
