defaults:
  - _hydra
  - _self_

checkpoint: ???           # a run folder, for its best weights, or one checkpoint file
output_dir: null          # null: a new folder under outputs/
model:
  _target_: null          # for a run with model=custom: name its factory again to allow the call
targets: []               # your own code that the checkpoint may call, such as [pkg.factory,pkg.dataset]
format: onnx              # onnx | pt2 | timm
input: tensor             # image: the ONNX file takes uint8 pixels of any size, and gives scores
opset: null               # for an older runtime, such as 17; null: that of torch's exporter
unknown: false            # the ONNX file also says whether an image is unlike the training images
amp: {}                   # empty: fp32. With any key: the checkpoint's amp settings in float16, plus that key
quantize: null            # int8: an ONNX file for CPUs, with as few layers in float as max_drop allows
max_drop: 0.01            # how far int8 may worsen the run's eval.monitor; 0.01 is one point of accuracy
calibration_images: 256   # how many training images int8 uses to measure the ranges of activations
data: {}                  # for quantize, input=image and unknown, if the run's images have moved: data.root=...
thresholds: null          # a threshold for each class: true, false or a file; null: if the run has eval.target_recall
