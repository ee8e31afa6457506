# For your own videos: two frozen video encoders, and a small network that is trained on flow.
rgb: # the scene and its objects
  base: probe
  data:
    crop: auto
flow:
  base: light
motion: # the actor, and the order of events
  base: probe
  model:
    backbone: facebook/vjepa2-vitl-fpc64-256
    motion_crop: auto
  data:
    segments: 16
    resize: [256, 256]
    crop: auto
fusion:
  weights: [1, 1, 1]
