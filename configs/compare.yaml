defaults:
  - _hydra
  - _self_

runs: ???                 # run folders, as in 'runs=[A,B]'
output_dir: null          # null: a new folder under outputs/
