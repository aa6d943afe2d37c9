defaults:
  - _common
  - _self_

name: fashion_mnist
root: null                # null: the user's cache folder; missing files are downloaded
download_url: null        # a mirror: the URL of a folder that holds the archives
