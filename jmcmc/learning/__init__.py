"""Gradients of expectations, and kernels tuned by gradient descent."""
