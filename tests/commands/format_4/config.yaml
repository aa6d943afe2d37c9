seed: 0
device: cpu
output_dir: format_4
resume: null
profile: false
train:
  epochs: 10
  max_steps: 3
  batch_size: 64
  accumulate: 1
  drop_last: false
  log_every: 20
  checkpoint_every: null
  ema_decay: 0.9
  ema_warmup: true
  early_stopping: null
  channels_last: true
  autotune: true
  tf32: null
  compile: false
  activation_checkpointing: false
  tensorboard: false
  keep_freed_memory: true
eval:
  every: 1
  batch_size: 64
  metrics:
  - top1
  - top5
  monitor: top1
  target_recall: null
  positive_class: null
  thumbnails: true
distributed:
  nproc: 1
  strategy: ddp
  offload: false
  sync_batch_norm: false
  find_unused_parameters: null
  timeout: 300.0
distill:
  checkpoint: null
  model: null
  target: null
  weight: 0.5
  temperature: 1.0
  mean: null
  std: null
amp:
  level: O0
  dtype: bfloat16
  use_promote: true
  master_grad: false
  custom_white_list: []
  custom_black_list: []
  fp32_modules: []
  loss_scale:
    enabled: null
    init: 65536.0
    dynamic: true
    growth_factor: 2.0
    growth_interval: 2000
    backoff_factor: 0.5
    backoff_after: 1
    patience: 20
  teacher_fp32_modules: []
  on_overflow: heal
  max_heals: 5
data:
  name: digits
  image_size:
  - 8
  - 8
  multi_scale: []
  mean:
  - 0.305
  std:
  - 0.376
  workers: 0
  cache: false
  train_transforms: []
  eval_transforms: []
  mix:
    mixup_alpha: 0.0
    cutmix_alpha: 0.0
    p: 1.0
    cutmix_share: 0.5
  intensity_range: null
  page: null
  bands: null
  background: null
  decoding: declared
  folds: null
  fold: 0
  leaks: exclude
  sampler: uniform
model:
  source: small_cnn
  pretrained: false
  freeze: []
  trial: true
  width: 2
  dropout: 0.1
loss:
  name: cross_entropy
  weight: 1.0
  label_smoothing: 0.0
  class_weights: null
optimizer:
  name: adamw
  lr: 0.002
  weight_decay: 0.05
  decay_norms_and_biases: false
  no_decay: []
  no_decay_if_present: []
  head_lr_multiplier: 1.0
  lr_multipliers: []
  layer_decay: null
  clip_norm: null
  clip_tensor_norm: null
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
schedule:
  name: cosine
  warmup_epochs: 0.0
  warmup_steps: null
  warmup_start_lr: 0.0
  by_epoch: false
  min_lr: 0.0
callbacks: []
