seed: 0
rgb:
  model:
    name: mcn
    backbone: resnet18
    pretrained: false
    width: 0.01
    use_3d: false
    width_3d: 1.0
    shortcut: pad
    discard_shortcuts: false
    dropout_2d: 0.5
    dropout_3d: 0.3
    dropout: 0.7
    partial_bn: true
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
    segments: 2
    interval:
    - 2
    - 10
    flow_length: 2
    flow_bound: 20.0
    resize:
    - 40
    - 40
    keep_aspect: false
    crop: 32
    scales:
    - 1.0
    - 0.8
    flip: true
    test_views: 1
  train:
    epochs: 1
    batch_size: 4
    accumulate: 1
    optimizer: sgd
    lr: 0.001
    momentum: 0.9
    nesterov: false
    weight_decay: 0.0001
    clip_norm: 50.0
    label_smoothing: 0.0
    bias_lr: 2.0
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
    use_3d: false
    width_3d: 1.0
    shortcut: pad
    discard_shortcuts: false
    dropout_2d: 0.5
    dropout_3d: 0.3
    dropout: 0.7
    partial_bn: true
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
    segments: 2
    interval:
    - 2
    - 10
    flow_length: 2
    flow_bound: 20.0
    resize:
    - 40
    - 40
    keep_aspect: false
    crop: 32
    scales:
    - 1.0
    - 0.8
    flip: true
    test_views: 1
  train:
    epochs: 1
    batch_size: 4
    accumulate: 1
    optimizer: sgd
    lr: 0.001
    momentum: 0.9
    nesterov: false
    weight_decay: 0.0001
    clip_norm: 20.0
    label_smoothing: 0.0
    bias_lr: 2.0
    first_convolution_lr: 5.0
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
fusion:
  learn: true
  weights:
  - 0.5
  - 0.5
