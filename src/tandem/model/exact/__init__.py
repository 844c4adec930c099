"""Puts the exact kernels into a model's modules."""
