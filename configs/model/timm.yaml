defaults:
  - _common
  - _self_

source: timm
name: ???
args: {}                  # for the constructor, as in +model.args.KEY=VALUE
