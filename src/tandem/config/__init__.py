"""The typed config: its schema, its files and its overrides."""
