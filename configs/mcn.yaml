# HTSNet's RGB stream: a 2D backbone with a 3D ResNet on its intermediate features.
# The paper's backbone is model.backbone=bninception. docs/models.md lists every departure from the paper.
model:
  name: mcn
data:
  segments: 16
  resize: [340, 256]
  crop: 224
train:
  epochs: 50
  batch_size: 16
  optimizer: sgd
  lr: 0.001
  weight_decay: 0.0001
  bias_lr: 2
  clip_norm: 50
  schedule: plateau
