level: O2                 # O0 | OD | O1 | O2
dtype: auto               # float16 | bfloat16 | auto: bfloat16 unless the accelerator lacks it
use_promote: true         # at O2, an unlisted op with an fp32 input runs in fp32
master_grad: false        # at O2, accumulate gradients in fp32
custom_white_list: []     # ops that always run in 16 bits
custom_black_list: []     # ops that always run in fp32
fp32_modules: []          # module names or globs that store and compute in fp32
teacher_fp32_modules: []  # the same, for a distillation teacher alone
on_overflow: heal         # heal: find the op, move it to fp32 and go on | stop
max_heals: 5
loss_scale:
  enabled: null           # null: on for float16, and for any static scale
  init: 65536.0
  dynamic: true
  growth_factor: 2.0
  growth_interval: 2000   # finite steps in a row
  backoff_factor: 0.5
  backoff_after: 1        # overflows in a row
  patience: 20            # overflows in a row that no scale can cure, before the run ends
