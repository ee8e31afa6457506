# What `fastvar experiment NAME` runs. A set's `settings` apply to all its configs; the command line overrides them.
frames:
  about: MCN on 16, 4, 8 and 20 frames
  configs: [mcn, mcn-n4, mcn-n8, mcn-n20]
no3d:
  about: MCN with and without its 3D net
  configs: [mcn, mcn-no3d]
streams:
  about: RGB, flow and the two fused
  configs: [mcn, flow, htsnet]
mdf-ablations:
  about: MDF, SD3DCNN and 3-LSTM, on 70/30 splits
  configs: [mdf, mdf-sd3d, mdf-3lstm]
ucf101:
  about: all that the papers ran on UCF101
  configs: [mcn, mcn-n4, mcn-n8, mcn-n20, mcn-no3d, flow, htsnet, mdf, mdf-sd3d, mdf-3lstm]
hmdb51:
  about: all that the papers ran on HMDB51
  configs: [mcn, mcn-no3d, flow, htsnet, mdf]
ucf11:
  about: MDF on 70/30 splits by source, and by clip as in its paper
  configs: [mdf, mdf-clips]

# The same at a size for one CPU core, on a few hundred real videos.
small-streams:
  about: streams and no3d, small, on ResNet-18
  configs: [mcn, mcn-no3d, flow, htsnet]
  settings: &small
    - model.backbone=resnet18.tv_in1k
    - model.width_3d=0.25
    - data.resize=144,108
    - data.crop=96
    - train.optimizer=adamw
    - train.schedule=one_cycle
    - train.keep=last
    - train.epochs=6
    - train.backbone_lr=0.3
    - train.bias_lr=1
    - train.clip_norm=5
    - flow.model.partial_bn=false
    - flow.data.flow_bound=5
    - flow.train.epochs=20
    - flow.train.backbone_lr=1
    - flow.train.first_convolution_lr=1
small-frames:
  about: frames, likewise
  configs: [mcn, mcn-n4, mcn-n8, mcn-n20]
  settings: *small
small-mdf:
  about: mdf-ablations, small, on ResNet-18
  configs: [mdf, mdf-sd3d, mdf-3lstm]
  settings:
    - model.backbone=resnet18.tv_in1k
    - model.width=0.25
    - data.segments=5
    - data.interval=4,20
    - data.resize=96,96
    - data.crop=96
    - train.schedule=one_cycle
    - train.keep=last
    - train.epochs=12
    - train.lr=0.001

# The same from scratch, for the generated videos.
toy-htsnet:
  about: frames, no3d and streams, for the demo set
  configs: [mcn, mcn-n4, mcn-n8, mcn-n20, mcn-no3d, flow, htsnet]
  settings:
    - model.pretrained=false
    - model.width=0.25
    - data.resize=64,64
    - data.crop=64
    - data.scales=[]
    - data.flip=false
    - data.test_views=1
    - train.optimizer=adamw
    - train.schedule=one_cycle
    - train.keep=last
    - train.epochs=12
    - train.lr=0.002
    - train.bias_lr=1
    - train.first_convolution_lr=1
    - train.clip_norm=5
    - flow.data.flow_bound=5
toy-mdf:
  about: mdf-ablations, for the demo set
  configs: [mdf, mdf-sd3d, mdf-3lstm]
  settings:
    - model.pretrained=false
    - model.width=0.125
    - data.partition=given
    - data.interval=2,2
    - data.segments=8
    - data.resize=40,40
    - data.crop=32
    - data.scales=1,0.9,0.8
    - train.optimizer=adamw
    - train.schedule=one_cycle
    - train.keep=last
    - train.batch_size=16
    - train.epochs=30
    - train.lr=0.001
