# Top-1 in percent, by config and official split. A data set is identified by its class count and one class name.
# The HTSNet figures are from "A heterogeneous two-stream network for human action recognition"; MDF's is from
# Ou and Sun, 2021, on a random split that was not published.
UCF101:
  classes: 101
  known_by: ApplyEyeMakeup
  top1:
    mcn: {1: 90.79, 2: 90.44, 3: 90.41}
    mcn-n4: {1: 89.71}
    mcn-n8: {1: 90.44}
    mcn-n20: {1: 90.81}
    mcn-no3d: {1: 85.5, 2: 84.9, 3: 84.5}
    flow: {1: 87.06, 2: 90.23, 3: 89.94}
    htsnet: {1: 95.15, 2: 95.24, 3: 95.42}
HMDB51:
  classes: 51
  known_by: brush_hair
  top1:
    mcn: {1: 62.55, 2: 60.52, 3: 62.75}
    mcn-no3d: {1: 52.4, 2: 50.0, 3: 49.2}
    flow: {1: 63.07, 2: 61.76, 3: 63.27}
    htsnet: {1: 74.31, 2: 71.24, 3: 73.59}
UCF11:
  classes: 11
  known_by: trampoline_jumping
  top1:
    mdf: {by clip: 97.7}
    mdf-clips: {by clip: 97.7}
