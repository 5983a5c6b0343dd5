name: burn_in
description: >-
  Every action for four hours, to bring out faults that need heat and time.
aliases: [levels/rvs_level_5]
actions:
  - {kind: gemm, precision: fp64, seconds: 900}
  - {kind: gemm, precision: fp32, seconds: 900}
  - {kind: gemm, precision: tf32, seconds: 900}
  - {kind: gemm, precision: fp16, seconds: 900}
  - {kind: gemm, precision: bf16, seconds: 900}
  - {kind: gemm, precision: int8, seconds: 900}
  - {kind: gemm, precision: fp8, seconds: 900}
  - {kind: units, seconds: 900}
  - {kind: memory, seconds: 2700}
  - {kind: bandwidth, seconds: 300}
  - {kind: pcie, seconds: 300}
  - {kind: peer, seconds: 300}
  - {kind: power, seconds: 2700}
  - {kind: power, seconds: 900, pulse_s: 1}
