"""What `tandem plan` works out: who runs where, the memory of each, and what would fit instead."""
