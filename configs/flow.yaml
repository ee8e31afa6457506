# HTSNet's flow stream: a 2D backbone on three stacks of five TV-L1 fields, tested on ten crops.
# The paper's backbone is model.backbone=bninception. docs/models.md lists every departure from the paper.
base: mcn
model:
  name: flow
data:
  modality: flow
  segments: 3
  flow_length: 5
  test_views: 10
train:
  epochs: 300
  clip_norm: 20
  first_convolution_lr: 5
