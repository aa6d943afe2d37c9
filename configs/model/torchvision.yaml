defaults:
  - _common
  - _self_

source: torchvision
name: ???
args: {}                  # for the constructor, as in model.args.KEY=VALUE
args_for: {}              # {NAME: {KEY: VALUE}}: further args that apply only while model.name is NAME
