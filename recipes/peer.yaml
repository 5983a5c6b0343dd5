name: peer
description: >-
  Checked copies between every pair of GPUs. If several pairs fail, the GPU common to them fails.
aliases: [pbqt_single]
actions:
  - {kind: peer, seconds: 30}
