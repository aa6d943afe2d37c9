defaults:
  - _hydra
  - _self_

checkpoint: ???           # a run folder, for its best weights, or one checkpoint file
output_dir: null          # null: a new folder under outputs/
model:
  _target_: null          # for a run with model=custom: name its factory again to allow the call
targets: []               # your own code that the checkpoint may call, such as [pkg.factory,pkg.dataset]
device: auto
split: val                # val | test

# Any key of these sections replaces the checkpoint's, as in amp.level=O0 or data=folder data.root=DIR.
amp: {}
data: {}
eval: {}
