defaults:
  - _common
  - _self_

name: bce_probability     # for a model that ends in a sigmoid
sum_classes: false        # add the losses of the classes instead of averaging them
