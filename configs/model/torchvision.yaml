defaults:
  - _common
  - _self_

source: torchvision
name: ???
args: {}                  # for the constructor, as in +model.args.KEY=VALUE
