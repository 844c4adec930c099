"""Which experts each token goes to, in a mixture of experts."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Routes:
    """A route is one token's way to one of its experts. Route `token * k + j` is that token's choice `j` of `k`.

    Nothing here waits for a GPU, and no shape depends on the choices.
    """

    choices: Tensor  # int64 [tokens, k]: the expert of each route
    experts: int
    resident: bool = False  # a decode step that is replayed with other choices, so the host must not look at them

    @property
    def order(self) -> Tensor:
        """The routes, expert by expert. Within an expert they stay in order, so that its gradient's sum repeats."""
        return self._sorted[1]

    @cached_property
    def starts(self) -> Tensor:
        """[experts + 1]: where each expert's routes start in `order`, and where the last one's end."""
        return torch.searchsorted(self._sorted[0], torch.arange(self.experts + 1, device=self.choices.device))

    def check(self, x: Tensor, weight: Tensor) -> None:
        """Raise ValueError unless `expert_linear` can multiply these."""
        tokens, k = self.choices.shape
        if weight.shape[:-2] != (self.experts,) or x.shape not in [(tokens, rows, weight.shape[2]) for rows in (1, k)]:
            raise ValueError(
                f"cannot multiply {tuple(x.shape)} by {tuple(weight.shape)}, "
                f"for {tokens} tokens that each choose {k} of {self.experts} experts"
            )

    @cached_property
    def _sorted(self) -> tuple[Tensor, Tensor]:
        return self.choices.flatten().sort(stable=True)
