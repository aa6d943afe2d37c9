defaults:
  - _hydra
  - _self_

checkpoint: ???           # a run folder, for its best weights, or one checkpoint file
output_dir: null          # null: a new folder under outputs/
model:
  _target_: null          # for a run with model=custom: name its factory again to allow the call
targets: []               # your own code that the checkpoint may call, such as [pkg.factory,pkg.dataset]
input: ???                # an image, a folder, or a list of them
format: jsonl             # jsonl: the best labels | csv: a score for every class
embeddings: false         # also write embeddings.npy, with a row of features for each image
heatmaps: false           # also write heatmaps/, which shows for each image what spoke for its answer
unknown: false            # also say whether each image is unlike the training images
page: null                # which page to read of files with several, from 0; null: the run's data.page
device: auto
batch_size: 64
workers: null             # processes that load images; null: chosen for you
top_k: null               # the most labels listed for an image; null: 5, or all for multi-label data
threshold: null           # the lowest score that is listed; null: 0, or 0.5 for multi-label data
amp: {}                   # empty: fp32. With any key: the checkpoint's amp settings, plus that key
thresholds: null          # a threshold for each class: true, false or a file; null: if the run has eval.target_recall
