defaults:
  - _hydra
  - _self_

device: auto
output_dir: null          # null: a new folder under outputs/
checks: ['*']             # names or globs, as in 'checks=[kernels_*,resume]'; the timings are time_*
minutes: 5                # for the whole command; timings that do not fit are skipped
check_seconds: 150        # the limit of each check; a timing may take all the time that is left
at_once: null             # checks that run side by side; null: by the cores and the memory
batch_size: null          # of the timed models; null: by the device's memory
