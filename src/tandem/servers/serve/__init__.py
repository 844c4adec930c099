"""The built-in engine as an HTTP server."""
