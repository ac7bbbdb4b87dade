"""From an nn.Module on the meta device to the IR."""
