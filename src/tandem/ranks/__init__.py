"""Several processes as one trainer. Rank 0 leads, and the others carry out its commands."""
