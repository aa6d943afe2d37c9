"""Several processes that train one model, on torch.distributed's own engines."""
