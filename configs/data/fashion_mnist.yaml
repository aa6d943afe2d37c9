defaults:
  - _common
  - _self_

name: fashion_mnist
root: null                # null: ~/.cache/ampclas/fashion_mnist; missing files are downloaded
download_url: null        # a mirror: the URL of a folder that holds the archives
