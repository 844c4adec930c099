"""Generation on servers: the pool, the clients of the three engines, weight sync and `tandem serve`."""
