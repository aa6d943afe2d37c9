defaults:
  - _common
  - _self_

name: cifar100
root: null                # null: the user's cache folder; missing files are downloaded
download_url: null        # a mirror: the URL of a folder that holds the archives
train_transforms:
  - {name: random_shift, pixels: 4}
  - {name: flip}
