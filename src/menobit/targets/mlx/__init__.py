"""The MLX target, which writes a directory for mlx-lm without importing mlx."""
