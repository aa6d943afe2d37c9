image_size: null          # a number or [height, width]; null: the pretrained weights', the data set's, or 224
multi_scale: []           # sizes that training batches take in turn; train.batch_size is for the first
mean: null                # null: the pretrained model's, or else the data set's
std: null
workers: null             # null: by the cores and the memory
cache: false              # true, or a folder: keep decoded, reduced copies of image files on disk
intensity_range: null     # [black, white] for deep images; null: the pretrained run's, or from the images
page: null                # which page to read of files with several, from 0
bands: null               # the 1 or 3 bands that make the picture, from 0; null: the declared colours
background: null          # the grey behind transparent pixels, 0 to 255; null: one on which the marks show
decoding: null            # declared: follow each file's tags; pillow: as earlier releases; null: declared
folds: null               # k: validate on one of k parts of the training images
fold: 0                   # which part, from 0; all: train each, and pool their scores
leaks: exclude            # keep: score images that the model trained on too, as a benchmark publishes them
sampler: uniform          # balanced: each epoch draws every class equally often
train_transforms: []
eval_transforms: []
mix:
  mixup_alpha: 0.0
  cutmix_alpha: 0.0
  p: 1.0                  # the share of batches that are mixed
  cutmix_share: 0.5       # with both alphas, how often it is CutMix
