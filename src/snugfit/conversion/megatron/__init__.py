"""What Megatron expects: models, parallel layouts, arguments, key names and both disk formats.

`architecture`, `layout` and `arguments` import no PyTorch.
"""
