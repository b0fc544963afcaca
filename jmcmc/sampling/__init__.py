"""Running kernels: warm-up, draws, checks and results."""
