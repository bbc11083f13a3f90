"""The formats of quantized weights. Each is a subclass of `packed.Packed`."""
