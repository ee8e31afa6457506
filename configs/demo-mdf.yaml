# A small MDF, from scratch, for the demo's videos.
base: demo
model:
  name: mdf
  width: 0.125
data:
  sampling: interval
  interval: [2, 2]
  segments: 8
  resize: [40, 40]
  crop: 32
  scales: [1, 0.9, 0.8] # MDF flattens its last map, and without crops it memorizes the textures
train:
  epochs: 30
  lr: 0.001
