"""The built-in generation engine: its scheduler, its paged KV cache and its decoders."""
