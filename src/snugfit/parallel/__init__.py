"""Several processes working together. No other package imports `torch.distributed`."""
