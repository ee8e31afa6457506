# Ablation: MCN without its 3D network.
base: mcn
model:
  use_3d: false
