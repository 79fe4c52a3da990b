"""The executor for any `nn.Module` that is in memory."""
