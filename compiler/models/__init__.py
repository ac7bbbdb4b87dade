"""Where a model and its starting weights come from."""
