"""Model checkpoints as files: finding, downloading and checking them."""
