"""Several processes working together. No other package forms a process group."""
