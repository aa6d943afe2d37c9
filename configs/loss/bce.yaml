defaults:
  - _common
  - _self_

name: bce
sum_classes: false        # add the losses of the classes instead of averaging them
pos_weight: null          # for each class, the weight of its positive images
weight_by_rarity: false   # weigh each label by exp(1 - the share of images that have that label)
