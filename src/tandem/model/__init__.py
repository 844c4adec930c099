"""One `transformers` model, run the same way for the generator and the trainer."""
