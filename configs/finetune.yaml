# Fine-tunes a video encoder, starting from the linear head: its last two blocks on a CPU, and all of it on a GPU.
base: probe
model:
  name: finetune
data:
  holdout: 0.15
  scales: [1, 0.875, 0.75] # on a GPU; a CPU trains on the test view
train:
  epochs: auto
  balance: true
  batch_size: 16
  optimizer: adamw
  lr: 0.00002
  weight_decay: 0.05
  clip_norm: 1
  schedule: one_cycle
  warmup: 0.1
