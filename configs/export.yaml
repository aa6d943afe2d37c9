defaults:
  - _hydra
  - _self_

checkpoint: ???           # a run folder (its best weights), or one checkpoint in it
output_dir: null          # null: a new folder under outputs/
model:
  _target_: null          # for a run with model=custom: its factory, named again to allow the call
targets: []               # the run's own code that may be called here, such as [pkg.factory,pkg.dataset]
format: onnx              # onnx | pt2 | timm
amp: {}                   # fp32 unless a key is given; the others are then the checkpoint's, with float16
quantize: null            # int8: an ONNX file for CPUs, with as few layers in float as max_drop allows
max_drop: 0.01            # how much worse the run's eval.monitor may get; 0.01 is one point of accuracy
calibration_images: 256   # the training images from which the ranges of activations are measured
data: {}                  # for quantize, if the run's images have moved: data.root=...
thresholds: false         # true for the run's thresholds.json, or such a file: a threshold for each class
