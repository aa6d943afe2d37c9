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
targets: []               # with resume: the run's own code that may be called, such as [pkg.factory]
profile: false            # true, or a number of steps: write a trace, and print where a step's time goes
callbacks: []             # your own, as [{_target_: pkg.Logger, args: {}}]; they run on rank 0 unless every_rank: true

train:
  epochs: 10              # 0: only score and save the starting weights
  max_steps: null         # optimizer steps, skipped ones included; replaces epochs
  batch_size: 64          # per process
  accumulate: 1           # batches per optimizer step
  drop_last: false
  log_every: 20           # steps
  checkpoint_every: null  # steps; always at the end of an epoch
  ema_decay: null
  ema_warmup: true
  early_stopping: null    # evaluations without a better eval.monitor
  channels_last: true
  autotune: true          # on a GPU, let cuDNN time its convolutions and take the fastest
  tf32: null              # on a GPU, fp32 products with 10-bit mantissas; null: torch's choice, convolutions only
  compile: false
  activation_checkpointing: false  # true, or the names or globs of the blocks to recompute
  tensorboard: false
  keep_freed_memory: true # on a CPU with glibc, reuse freed memory instead of returning it: faster, but larger

eval:
  every: 1                # epochs; always at the end of the run
  batch_size: null        # null: train.batch_size
  metrics: []             # f1, precision, recall, auc; topK, mean_per_class; for multi-label data map
  monitor: null           # null: top1, or map for multi-label data
  target_recall: null     # for two classes or multi-label data, what thresholds must reach; null: the best F1
  positive_class: null    # of two classes, the one whose threshold decides; null: the rarer
  thumbnails: true        # false keeps your images out of report.html

distributed:
  nproc: 1                # processes to start here; torchrun's environment wins
  strategy: ddp           # ddp | stage1 | stage2 | stage3
  offload: false          # keep the sharded state on the host
  sync_batch_norm: false
  find_unused_parameters: null  # for ddp; null: if a trial pass leaves a parameter without a gradient
  timeout: 300            # seconds that ranks wait for one that hangs

distill:
  checkpoint: null        # the teacher's run folder
  model: null             # or a pretrained model: {source: timm, name: resnet50, pretrained: true}
  target: null            # the teacher's factory, if its run used model=custom
  weight: 0.5             # the teacher's share of the loss
  temperature: 1.0
  mean: null              # for distill.model, if its weights do not bring the right mean and std
  std: null
