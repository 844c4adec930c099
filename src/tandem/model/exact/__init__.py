"""Puts the exact kernels into a model, and checks at start-up that they compute what the model does."""
