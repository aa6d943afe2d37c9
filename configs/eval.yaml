defaults:
  - _hydra
  - _self_

checkpoint: ???           # a run folder (its best weights), or one checkpoint in it
output_dir: null          # null: a new folder under outputs/
model:
  _target_: null          # for a run with model=custom: its factory, named again to allow the call
targets: []               # the run's own code that may be called here, such as [pkg.factory,pkg.dataset]
device: auto
split: val                # val | test

# Any key of these sections replaces the checkpoint's, as in amp.level=O0 or data=folder data.root=DIR.
amp: {}
data: {}
eval: {}
