image_size: null          # a number or [height, width]; null: the data set's own, or 224 for files
mean: null                # null: the pretrained model's, or else the data set's
std: null
workers: null             # null: by the number of cores
train_transforms: []
eval_transforms: []
mix:
  mixup_alpha: 0.0
  cutmix_alpha: 0.0
  p: 1.0                  # the share of batches that are mixed
  cutmix_share: 0.5       # with both alphas, how often it is CutMix
