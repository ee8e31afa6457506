# The fastest recipe: a linear head on a frozen video encoder.
model:
  name: probe
  backbone: microsoft/xclip-base-patch32
data:
  segments: 8
  resize: [224, 224]
  crop: 224
  scales: [1]
  keep_aspect: true
  flip: false # a flipped clip may belong to another class, as with "swipe left"
