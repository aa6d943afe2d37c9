# Hydra's own settings, shared by every command. The commands make their folders and logs themselves.
defaults:
  - override hydra/job_logging: none

hydra:
  run:
    dir: .
  sweep:
    dir: ${first_set:${output_dir},outputs/sweep-${now:%Y%m%d-%H%M%S}}
  output_subdir: null
  hydra_logging:
    root:
      level: WARNING
  job:
    chdir: false
  callbacks:
    sweep:
      _target_: ampclas.__main__.Report
  help:
    app_name: ampclas
    header: Override any key as key=value, and choose from a group as group=option. -m sweeps over a,b,c.
    footer: docs/config.md describes each key. --hydra-help lists Hydra's own flags.
