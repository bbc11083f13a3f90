"""What is read from and written to disk: models, adapters and runs."""
