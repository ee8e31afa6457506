# Ablation: MCN on 4 frames.
base: mcn
data:
  segments: 4
