defaults:
  - _common
  - _self_

source: transformers
name: ???                 # a Hugging Face name, such as facebook/dinov2-small, or a folder
pretrained: true
args: {}                  # changes to the model's config.json, as in model.args.KEY=VALUE
