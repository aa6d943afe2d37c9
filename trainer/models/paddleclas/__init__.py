"""PaddleClas's architectures, made of timm's and torchvision's blocks, and its weight files."""
