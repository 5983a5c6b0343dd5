name: power
description: >-
  Checked full load on all GPUs together, compared with each one's power limit, then pulses between idle and full load.
aliases: [iet_single, iet_stress]
actions:
  - {kind: power, seconds: 120}
  - {kind: power, seconds: 60, pulse_s: 1}
