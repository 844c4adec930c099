"""Draws one to five circles on a white square, and rewards the answer that counts them."""

import random
import re

from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "orange", "purple", "black"]
TRAINING_IMAGES = 120  # each is seen twice, and the frozen tower encodes it only once


def row(seed, trainer_state):
    return held_out(seed % TRAINING_IMAGES, trainer_state)


def held_out(seed, trainer_state):
    """The seeds of held-out rows are never those of training rows."""
    rng = random.Random(seed)
    count = 1 + seed % 5
    image = Image.new("RGB", (256, 256), "white")
    for cell in rng.sample(range(9), count):
        x, y = (43 + 85 * place + rng.randint(-10, 10) for place in divmod(cell, 3))
        ImageDraw.Draw(image).circle((x, y), rng.randint(18, 28), fill=rng.choice(COLOURS))
    return {"prompt": "How many circles are there?", "image": image, "count": count}


def correct(completions, count, **kwargs):
    """1 if the first number in the completion is the count."""
    return [float(re.findall(r"\d+", text)[:1] == [str(right)]) for text, right in zip(completions, count, strict=True)]
