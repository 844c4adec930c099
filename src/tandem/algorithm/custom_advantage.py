"""Calls a user's own function for advantages, and checks what it returns."""

from typing import Any

import numpy as np

from tandem.errors import InputError
from tandem.system.user_code import load_object
from tandem.types import Group


class CustomAdvantage:
    """The function that `algorithm.advantage` names. It gets a group's samples, but none that was skipped."""

    def __init__(self, name: str) -> None:
        self.name = name
        try:
            self.function = load_object(name)
        except (Exception, SystemExit) as error:
            raise InputError(f"algorithm.advantage: cannot load {name}: {error}") from error

    def __call__(self, group: Group) -> list[list[float]]:
        """Return, for each sample, an advantage for each of its turns or a single one for all of them."""
        samples = [sample for sample in group.samples if not sample.skipped]
        found = {sample: [0.0] for sample in group.samples}
        try:
            for sample, given in zip(samples, self.function(list(samples)) if samples else [], strict=True):
                found[sample] = _checked(given, len(sample.turns))
        except Exception as error:
            raise InputError(
                f"algorithm.advantage: {self.name} failed on {group.prompt.where}: {error!r}. For each sample "
                "it should return a finite number, or a list with one for each turn."
            ) from error
        return list(found.values())


def _checked(given: Any, turns: int) -> list[float]:
    values = np.asarray(given, dtype=float)
    if values.shape not in ((), (turns,)) or not np.isfinite(values).all():
        raise ValueError(f"it gave {given!r:.100} to a sample of {turns} turns")
    return values.reshape(-1).tolist() or [0.0]
