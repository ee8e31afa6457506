# MDF, reconstructed from its paper's text. The paper gives no optimizer, so those settings are untuned.
model:
  name: mdf
data:
  sampling: interval
  segments: 17
  resize: [224, 224]
  scales: []
  flip: false
  partition: groups # the paper draws 70% of the clips; drawing whole sources keeps near-duplicates in one split
  test_share: 0.3
train:
  epochs: 30
  batch_size: 8
  optimizer: adam
  lr: 0.0001
  backbone_lr: 0.1
  weight_decay: 0
  clip_norm: 5
  schedule: plateau
