# A small MCN, from scratch, for the generated videos whose classes differ only in motion.
model:
  name: mcn
  pretrained: false
  width: 0.25
data:
  segments: 8
  resize: [64, 64]
  crop: 64
  scales: []
  flip: false # it would turn "left" into "right"
train:
  epochs: 16
  optimizer: adamw
  lr: 0.002
  clip_norm: 5
  schedule: one_cycle
  keep: last
