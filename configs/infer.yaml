defaults:
  - _hydra
  - _self_

checkpoint: ???           # a run folder (its best weights), or one checkpoint in it
output_dir: null          # null: a new folder under outputs/
model:
  _target_: null          # for a run with model=custom: its factory, named again to allow the call
targets: []               # the run's own code that may be called here, such as [pkg.factory,pkg.dataset]
input: ???                # an image, a folder, or a list of them
format: jsonl             # jsonl: the best labels | csv: a score for every class
embeddings: false         # also write embeddings.npy, with a row for each image
device: auto
batch_size: 64
workers: null
top_k: null               # null: 5, or all classes for multi-label data
threshold: null           # the lowest score that is listed; null: 0, or 0.5 for multi-label data
amp: {}                   # fp32 unless a key is given; the others are then the checkpoint's
thresholds: false         # true for the run's thresholds.json, or such a file: a threshold for each class
