seed: 0
rgb:
  model:
    name: probe
    backbone: resnet18
    pretrained: false
    width: 0.01
    use_3d: true
    width_3d: 1.0
    shortcut: pad
    discard_shortcuts: false
    dropout_2d: 0.5
    dropout_3d: 0.3
    dropout: 0.7
    partial_bn: true
    echoes: false
    motion: md3d
    lstms:
    - z
    - f6
    - p
    - f7
  data:
    holdout: 0.25
    partition: given
    test_share: 0.2
    background: false
    prepared: false
    backend: auto
    nvdec_share: 0.1
    workers: 0
    modality: rgb
    sampling: segments
    segments: 6
    interval:
    - 2
    - 10
    flow_length: 2
    flow_bound: 4.0
    flow_rate: 0.0
    resize:
    - 36
    - 36
    keep_aspect: true
    crop:
    - 32
    - 32
    scales:
    - 1.0
    focus: false
    flip: false
    tempo_jitter: 0.0
    speed_jitter: 0.0
    test_segments: 2
    test_views: 1
  train:
    epochs: 1
    epoch_size: 8
    balance: false
    batch_size: 16
    accumulate: 1
    optimizer: sgd
    lr: 0.001
    momentum: 0.9
    nesterov: false
    weight_decay: 0.0001
    clip_norm: 50.0
    label_smoothing: 0.0
    bias_lr: 1.0
    first_convolution_lr: 1.0
    backbone_lr: 1.0
    schedule: plateau
    decay: 0.1
    patience: 5
    decay_steps: 2000
    warmup: 0.2
    keep: best
    sync_bn: false
    cuda_graph: true
    checkpoint_minutes: 5.0
flow:
  model:
    name: flow
    backbone: resnet18
    pretrained: false
    width: 0.01
    use_3d: true
    width_3d: 1.0
    shortcut: pad
    discard_shortcuts: false
    dropout_2d: 0.5
    dropout_3d: 0.3
    dropout: 0.5
    partial_bn: false
    echoes: true
    motion: md3d
    lstms:
    - z
    - f6
    - p
    - f7
  data:
    holdout: 0.25
    partition: given
    test_share: 0.2
    background: false
    prepared: false
    backend: auto
    nvdec_share: 0.1
    workers: 0
    modality: flow
    sampling: segments
    segments: 1
    interval:
    - 2
    - 10
    flow_length: 2
    flow_bound: 4.0
    flow_rate: 12.5
    resize:
    - 36
    - 36
    keep_aspect: true
    crop: 32
    scales:
    - 0.875
    - 0.75
    - 0.66
    - 0.58
    focus: true
    flip: false
    tempo_jitter: 0.5
    speed_jitter: 0.35
    test_segments: 2
    test_views: 1
  train:
    epochs: 1
    epoch_size: 8
    balance: true
    batch_size: 32
    accumulate: 1
    optimizer: adamw
    lr: 0.001
    momentum: 0.9
    nesterov: false
    weight_decay: 0.05
    clip_norm: 5.0
    label_smoothing: 0.1
    bias_lr: 1.0
    first_convolution_lr: 1.0
    backbone_lr: 1.0
    schedule: one_cycle
    decay: 0.1
    patience: 5
    decay_steps: 2000
    warmup: 0.15
    keep: last
    sync_bn: false
    cuda_graph: true
    checkpoint_minutes: 5.0
fusion:
  learn: true
  weights:
  - 0.9
  - 2.0
