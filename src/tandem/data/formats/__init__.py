"""One reader for each way of keeping rows. A heavy library is imported only by the function that needs it."""
