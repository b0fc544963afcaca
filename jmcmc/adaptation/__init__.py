"""Estimators that tune kernels during warm-up."""
