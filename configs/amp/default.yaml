level: O2                 # O2: 16-bit weights too | O1: 16-bit products | OD: O1 with the rest in fp32 | O0: fp32
dtype: auto               # float16 | bfloat16 | auto: bfloat16 unless the accelerator lacks it
use_promote: true         # at O2, an op on neither list runs in fp32 if one of its inputs is fp32
master_grad: false        # at O2, accumulate gradients in fp32
custom_white_list: []     # ops that always run in 16 bits
custom_black_list: []     # ops that always run in fp32
fp32_modules: []          # module names or globs that store and compute in fp32
teacher_fp32_modules: []  # modules of a distillation teacher that store and compute in fp32
on_overflow: heal         # heal: find the op that overflows, move it to fp32 and go on | stop: end the run
max_heals: 5              # after this many heals, persistent overflow ends the run
loss_scale:
  enabled: null           # null: on for float16, and for bfloat16 only with dynamic: false
  init: 65536.0
  dynamic: true           # false keeps the scale fixed at init
  growth_factor: 2.0
  growth_interval: 2000   # the scale grows after this many finite steps in a row
  backoff_factor: 0.5
  backoff_after: 1        # the scale falls after this many overflows in a row
  patience: 20            # overflow is persistent after this many skipped steps in a row that no scale can save
