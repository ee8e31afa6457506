# Image networks only, 220 MB in all: a frozen one for appearance, and a small one trained on flow for motion.
data:
  keep_aspect: true
  flip: false # a flipped clip may belong to another class, as with "swipe left"
rgb:
  model:
    name: probe
  data:
    segments: 6
    resize: [192, 192]
    crop: auto
    scales: [1]
flow:
  model:
    name: flow
    backbone: resnet18.tv_in1k
    dropout: 0.5
    partial_bn: false
    echoes: true
  data:
    modality: flow
    segments: 1
    test_segments: 12
    flow_length: 10
    flow_rate: 12.5
    flow_bound: 10
    flow_lossless: true
    focus: true
    tempo_jitter: 0.5
    speed_jitter: 0.35
    resize: [128, 128]
    crop: 96
    scales: [0.875, 0.75, 0.66, 0.58]
  train:
    epochs: auto
    epoch_size: 2560
    balance: true
    batch_size: 32
    optimizer: adamw
    lr: 0.0003
    weight_decay: 0.05
    label_smoothing: 0.1
    clip_norm: 5
    schedule: one_cycle
    warmup: 0.15
    keep: last
fusion:
  weights: [0.9, 2]
