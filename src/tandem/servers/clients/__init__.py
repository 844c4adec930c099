"""How each engine's server is started, and how it is spoken to."""
