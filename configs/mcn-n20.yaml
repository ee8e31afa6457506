# Ablation: MCN on 20 frames.
base: mcn
data:
  segments: 20
