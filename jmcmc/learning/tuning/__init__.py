"""Training kernels with optax."""
