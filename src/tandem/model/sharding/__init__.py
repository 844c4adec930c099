"""Divides a model among ranks: by shards, by tensors and by sequence."""
