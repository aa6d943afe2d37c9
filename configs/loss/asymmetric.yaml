defaults:
  - _common
  - _self_

name: asymmetric          # for multi-label data with few positives
sum_classes: false        # add the losses of the classes instead of averaging them
gamma_pos: 1.0            # how strongly easy positives are discounted
gamma_neg: 4.0            # how strongly easy negatives are discounted
margin: 0.05              # a negative that scores below this costs nothing
