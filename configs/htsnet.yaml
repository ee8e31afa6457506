# HTSNet: both streams trained separately, then fused with learned weights.
rgb:
  base: mcn
flow:
  base: flow
