"""A game as an environment: guess a number from 1 to 9, with a hint after each try."""

import random
import re

TRIES = 4


class Guess:
    """Tandem makes one for each episode. The episodes of a group get the same seed, and so the same number."""

    def reset(self, seed: int) -> tuple[str, dict[str, object]]:
        self.number = random.Random(seed).randint(1, 9)  # its own generator, because episodes run side by side
        self.tries_left = TRIES
        return f"Guess my number, from 1 to 9. You have {TRIES} tries. Answer with one digit.", {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, object]]:
        """Returns the observation, the reward, whether the game is won, whether the tries have run out, and no info."""
        self.tries_left -= 1
        digits = re.findall(r"\d+", action)
        if len(digits) != 1:
            return "Answer with one digit.", -0.1, False, not self.tries_left, {}
        if int(digits[0]) == self.number:
            return "Right!", 1.0, True, False, {}
        return "Higher." if int(digits[0]) < self.number else "Lower.", 0.0, False, not self.tries_left, {}
