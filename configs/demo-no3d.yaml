# The demo without its 3D network. No single frame distinguishes the classes, so this stays near chance.
base: demo
model:
  use_3d: false
