"""KL divergence from the original model, and related metrics."""
