defaults:
  - train
  - _self_

labels: false             # also look for wrong labels, with a pretrained network
label_models:             # timm's names; the first whose weights can be had is used
  - vit_small_patch14_dinov2.lvd142m
  - convnext_tiny.fb_in22k
  - resnet50.a1_in1k
  - resnet18.a1_in1k
