name: quick
description: >-
  A check before a job starts. Checked matrix products in fp32 and fp16, each multiprocessor's arithmetic units, and every memory pattern once.
aliases: [levels/rvs_level_1]
actions:
  - {kind: gemm, precision: fp32, seconds: 1}
  - {kind: gemm, precision: fp16, seconds: 1.5}
  - {kind: units, seconds: 0.5}
  - {kind: memory, seconds: 1}
