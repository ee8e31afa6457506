# Ablation: MCN on 8 frames.
base: mcn
data:
  segments: 8
