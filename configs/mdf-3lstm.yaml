# Ablation: MDF with three first-layer LSTMs.
base: mdf
model:
  lstms: [z, f6, p]
