"""Tells weights that have diverged from sound ones, before they are written anywhere."""

import math

from tandem.errors import Diverged
from tandem.trainer.learner import Learner
from tandem.types import Tokens, TrainRow

LARGEST_SOUND_WEIGHT = 65504.0  # the largest number in float16


class DivergenceCheck:
    """Checks the learner's weights. Create it before training, because the starting weights set its limit."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        # Huge weights can give finite logits, because a norm that overflows gives zeros. So their size counts too.
        self.limit = max(LARGEST_SOUND_WEIGHT, 2 * learner.largest_weight())

    def require_sound(self, step: int, *, run_model: bool = True) -> None:
        """Raise `Diverged` if a weight is huge or NaN, or if the model's logits on a few tokens are not finite."""
        if self.learner.largest_weight() > self.limit:
            evidence = f"a weight is NaN or beyond {self.limit:g}"
        elif run_model and not self._has_finite_logits():
            evidence = "the model's logits are not finite"
        else:
            return
        raise Diverged(
            f"Training has diverged: after step {step}, {evidence}. These weights are not kept. "
            "Lower optimizer.lr, and pass --accept-changes."
        )

    def _has_finite_logits(self) -> bool:
        probe = [TrainRow(Tokens([1, 2]), [3, 0])]
        (logprobs,) = self.learner.logprobs([probe], temperature=1.0).values()
        return all(map(math.isfinite, logprobs))
