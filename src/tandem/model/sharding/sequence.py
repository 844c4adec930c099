"""Sequence parallelism: each rank runs some of a packed batch's tokens, and attention gathers the keys and values."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tandem.model.packing import PackedBatch
from tandem.ranks.mesh import Axis
from tandem.system.memory import trim_heap

STRIPE = 128  # tokens are dealt in turns, because later ones see more keys and only completions have logits


class TokenSlice:
    """This rank's tokens of a packed batch. Their spans still name rows of the whole."""

    def __init__(self, whole: PackedBatch, axis: Axis, device: torch.device) -> None:
        while len(whole) % axis.size:
            whole.extend([0], own_start=len(whole))  # it sees only itself, and nothing sees it
        turns = torch.arange(len(whole)).split(STRIPE * axis.size)
        dealt = torch.cat([turn.view(axis.size, -1) for turn in turns], dim=1)
        places = dealt.flatten().argsort()  # of each token, among the ranks' slices laid end to end
        outputs = places[whole.outputs]
        owners = outputs // dealt.shape[1]
        rows = outputs % dealt.shape[1]
        counts = F.one_hot(owners, axis.size).cumsum(0)

        # A rank without outputs takes one that is not its own, so that its backward pass joins the others'.
        own = (owners == axis.index).nonzero()[:, 0]
        self.outputs = own if len(own) else own.new_zeros(1)  # as indices into the whole packed batch's outputs
        tokens = dealt[axis.index].tolist()
        self.packed = PackedBatch(
            ids=[whole.ids[token] for token in tokens],
            positions=[whole.positions[token] for token in tokens],
            images=[whole.images[token] for token in tokens],
            rows=tokens,
            bounds=[whole.bounds[token] for token in tokens],
            outputs=rows[self.outputs].tolist(),
        )
        self._axis = axis
        self._places = places.to(device)
        self._most_outputs = int(counts.max())
        self._output_places = (owners * self._most_outputs + counts.gather(1, owners[:, None])[:, 0] - 1).to(device)

    def all_rows(self, tensor: Tensor) -> Tensor:
        """Gather the [heads, rows, size] keys or values of the whole packed batch, from each rank's."""
        if tensor.is_cpu:  # or each layer's gathered copies stay behind, as holes that are never reused
            trim_heap()
        return self._axis.gather(tensor, 1, len(self._places)).index_select(1, self._places)

    def all_outputs(self, values: Tensor) -> Tensor:
        """Gather a value or a row for each output of the whole packed batch, from one for each of `outputs`."""
        padding = values.new_zeros(self._most_outputs - len(values), *values.shape[1:])
        return self._axis.stack(torch.cat([values, padding])).flatten(0, 1).index_select(0, self._output_places)
