defaults:
  - _hydra
  - _self_

runs: ???                 # folders that train or eval wrote, as in 'runs=[A,B]'
output_dir: null          # null: a new folder under outputs/
