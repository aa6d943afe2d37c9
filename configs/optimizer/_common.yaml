decay_norms_and_biases: false
no_decay: []              # names or globs of further parameters without weight decay
no_decay_if_present: []   # the same, but one that matches nothing is no error
lr_multipliers: []        # [name or glob, factor] pairs, such as [[fc, 10]]; the last match wins
layer_decay: null         # such as 0.75: each layer's rate is this multiple of the next one's
clip_norm: null           # the norm of all gradients together
clip_tensor_norm: null    # the norm of each gradient
