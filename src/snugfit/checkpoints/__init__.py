"""Any checkpoint, Hugging Face's or Megatron's, as lazy tensors under either one's names."""
