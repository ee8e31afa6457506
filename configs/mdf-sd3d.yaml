# Ablation: MDF with temporal differences only, and no spatial gradients.
base: mdf
model:
  motion: sd3d
