decay_norms_and_biases: false
no_decay: []              # names or globs of further parameters without weight decay
no_decay_if_present: []   # like no_decay, but a name that matches nothing is not an error
head_lr_multiplier: 1.0   # the factor on lr for the layer that gives the class scores; auto: larger in a shorter run
lr_multipliers: []        # [name or glob, factor] pairs, such as [[fc, 10]]; the last match wins
layer_decay: null         # such as 0.75: each layer's rate is this multiple of the following layer's
clip_norm: null           # the largest norm of all gradients together
clip_tensor_norm: null    # the largest norm of each tensor's gradient
