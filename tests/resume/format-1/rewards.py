def count_of_a(completions, **kwargs):
    return [float(text.count("a")) for text in completions]
