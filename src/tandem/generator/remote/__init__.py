"""Generation on servers: their processes, their failures, and the sharing of work among them."""
