defaults:
  - _hydra
  - _self_
  - amp: default
  - data: digits
  - model: small_cnn
  - loss: auto
  - optimizer: adamw
  - schedule: cosine
  - experiment: null

seed: 0
device: auto
output_dir: null          # null: a new folder under outputs/
resume: null              # a run folder, or auto: continue output_dir if it holds a checkpoint
targets: []               # with resume: your own code that the checkpoint may call, such as [pkg.factory]
profile: false            # true, or a number of steps: write a trace, and print where a step's time goes
callbacks: []             # your own loggers and hooks, as [{_target_: pkg.Logger, args: {}}]
auto: null                # what to search among; experiment=auto fills it

train:
  epochs: 10              # 0: only score and save the starting weights
  max_steps: null         # optimizer steps, skipped ones included; replaces epochs
  minutes: null           # the time for the whole command; the run's length and schedule are fitted to it
  fill_minutes: null      # go on past epochs or max_steps to use that time; null: unless you set one of them
  stretch: []             # how a timed run went through its schedule; it writes this into its config.yaml
  fit_head: false         # true, or a number of images: start from a head fitted to the frozen network
  batch_size: 64          # per process
  accumulate: 1           # batches per optimizer step
  micro_batch: null       # the most images in one pass; a larger batch is taken in parts
  on_out_of_memory: heal  # heal: halve micro_batch and repeat the step | stop
  drop_last: false
  log_every: 20           # steps between log lines
  checkpoint_every: null  # steps between saves; the run also saves at the end of each epoch
  ema_decay: null         # such as 0.999: also keep and score an exponential moving average of the weights
  ema_warmup: true
  early_stopping: null    # stop after this many evaluations without a better eval.monitor
  channels_last: true
  autotune: true          # on a GPU, let cuDNN time its convolutions and take the fastest
  tf32: null              # on a GPU, compute fp32 products in TF32; null: torch's default, convolutions only
  compile: false          # true, or auto: only if that makes the whole run shorter
  cuda_graphs: false      # on an NVIDIA GPU, record a step once and replay it
  activation_checkpointing: false  # true, or the names or globs of the blocks to recompute
  tensorboard: false
  keep_freed_memory: true # on a CPU with glibc, reuse freed memory instead of returning it: faster, but larger

eval:
  every: 1                # epochs between evaluations; the run also evaluates at its end
  batch_size: null        # null: train.batch_size, or train.micro_batch if that is less
  metrics: []             # f1, precision, recall, sensitivity, specificity, auc, brier; topK, mean_per_class; map
  monitor: null           # the metric that picks the best checkpoint; null: top1, or map for multi-label data
  normal_class: null      # the class that means "no defect"; one threshold decides between it and all others
  target_recall: null     # the share of defects, or of each tag, that thresholds must catch; null: best F1
  target_specificity: null  # in place of target_recall: the share of the other images that must pass
  positive_class: null    # with two classes, the class whose threshold applies; null: the rarer
  calibrate: false        # fit a temperature on the validation images, which predictions and exports then use
  unit: image             # group: score each value of data.columns.group once, by its images' mean score
  by: []                  # columns of the table, such as [sex,view]: also score each of their values
  thumbnails: true        # false keeps your images out of report.html

distributed:
  nproc: 1                # processes to start on this machine; torchrun's settings override it
  strategy: ddp           # ddp | stage1 | stage2 | stage3; each stage shards more, to save memory
  offload: false          # keep a stage's shards in CPU memory
  sync_batch_norm: false
  find_unused_parameters: null  # for ddp; null: on if a trial pass leaves a parameter unused
  timeout: 300            # seconds that the processes wait for one that hangs

distill:
  checkpoint: null        # the teacher's run folder
  model: null             # or a pretrained model: {source: timm, name: resnet50, pretrained: true}
  target: null            # the teacher's factory, if its run used model=custom
  weight: 0.5             # the teacher's share of the loss
  temperature: 1.0
  once: false             # true, or a number of images: score each before training, and not in each step
  features: 0.0           # such as 10: the weight of a loss for predicting the teacher's features, stored once
  unlabelled: null        # a folder of further images, which the teacher labels once
  mean: null              # normalisation for distill.model; null: that of its published weights
  std: null
