# A torchvision transform needs no code: its class is the target.
#   ampclas train --config-dir examples --config-name perspective
defaults:
  - train
  - _self_

data:
  train_transforms:
    - name: custom
      _target_: torchvision.transforms.v2.RandomPerspective
      args: {distortion_scale: 0.2, p: 0.5}
