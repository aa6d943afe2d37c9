defaults:
  - _hydra
  - _self_

checkpoint: ???           # the teacher: a run folder, for its best weights, or one checkpoint file
latency_ms: ???           # the most time for one image on one thread of this machine, resizing included
minutes: 5                # for the whole command
unlabelled: null          # a folder of further images, which the teacher labels
output_dir: null          # null: a new folder under outputs/
resume: null              # auto: continue output_dir
frame_size: null          # [height, width] of the pixels that the file will be given; null: a typical image's
max_drop: 0.01            # how far int8 may worsen the run's eval.monitor
students:                 # timm's names, from small to large
  - mobilenetv3_small_100.lamb_in1k
  - mobilenetv3_large_100.ra_in1k
  - efficientnet_b0.ra_in1k
  - resnet18.a1_in1k
model:
  _target_: null          # for a run with model=custom: name its factory again to allow the call
targets: []               # your own code that the checkpoint may call, such as [pkg.factory,pkg.dataset]
seed: 0
device: auto              # for training

# These sections take any key of a training run. The student has the teacher's data and eval.
data: {}                  # if the images have moved: data.root=...
eval: {}
amp: {}
distributed: {}
distill:
  features: 10
train:
  batch_size: 32
  fit_head: true
optimizer:
  name: adamw
  lr: 0.0003
schedule:
  name: cosine
  warmup_steps: 20
