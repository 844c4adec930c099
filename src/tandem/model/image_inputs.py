"""Gives the text model the images of a packed batch: their features, their positions, and what their tokens see."""

import copy
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from tandem.errors import InputError
from tandem.model.packing import PackedBatch
from tandem.model.tower import Features, Tower
from tandem.types import Image


class ImageInputs(NamedTuple):
    """What the images of a packed batch change in its forward pass."""

    arguments: dict[str, Any]  # for the model: its positions, and the features if it has any placeholders
    ahead: dict[str, Tensor]  # by the kind of layer: how many of the following tokens each token also sees


class Vision:
    """Shows images to one model."""

    def __init__(self, tower: Tower) -> None:
        self.tower = tower
        self._bidirectional = _bidirectional_layers(tower.model)
        self._has_three_axes = hasattr(tower.model.base_model, "get_rope_index")

    def inputs(self, packed: PackedBatch, device: torch.device) -> ImageInputs:
        """Collect the inputs of a batch. It may have only a part of an image, whose other tokens are cached."""
        runs = _runs_in_images(packed)
        features = self.tower.features(image.file for image, _, _ in runs)
        positions = torch.tensor(self.rotary_positions(packed))
        positions = positions.repeat(3, 1, 1) if self._has_three_axes else positions[None]
        ahead = torch.zeros(len(packed), dtype=torch.int64)
        values = []
        for image, tokens, offsets in runs:
            own = features[image.file]
            if len(own.ids) != image.length:
                raise InputError(
                    f"An image has {image.length} tokens in its prompt, and {len(own.ids)} for the model. Give the "
                    "teacher and any server the model's own processor and model.processor_args."
                )
            is_placeholder = torch.tensor(own.ids) == self.tower.processor.placeholder
            rows = (is_placeholder.cumsum(0) - 1)[offsets][is_placeholder[offsets]]
            values.append(self.tower.tracked(image.file, own.values).index_select(1, rows))
            ahead[tokens] = _following_placeholders(is_placeholder.tolist())[offsets]
            if own.positions is not None:
                positions[:, 0, tokens] += own.positions[:, offsets] - offsets
        arguments: dict[str, Any] = {"position_ids": positions.to(device)}
        if values:
            arguments["mm_encoder_outputs"] = {"image": self._as_output(torch.cat(values, dim=1).to(device))}
        return ImageInputs(arguments, dict.fromkeys(self._bidirectional if values else (), ahead))

    def rotary_positions(self, packed: PackedBatch) -> list[int]:
        """Return the position of each token of text. On three axes, an image takes fewer positions than tokens."""
        if not self._has_three_axes:
            return packed.positions
        features = self.tower.features(image.file for images in packed.images for image in images)
        shifts = {file: _shift_after(own) for file, own in features.items()}
        return [
            position + sum(shifts[image.file] for image in images if image.stop <= position)
            for position, images in zip(packed.positions, packed.images, strict=True)
        ]

    def _as_output(self, values: Tensor) -> Any:
        embeddings, *added = values
        pooled = [embeddings] if self.tower.is_list else embeddings
        return ModelOutput(pooler_output=pooled, deepstack_features=[[layer] for layer in added])


def _runs_in_images(packed: PackedBatch) -> list[tuple[Image, Tensor, Tensor]]:
    """List each run of tokens that lie in one image: the image, their indices, and their offsets in it."""

    def image_at(token: int) -> Image | None:
        return next(
            (image for image in packed.images[token] if image.start <= packed.positions[token] < image.stop), None
        )

    positions = torch.tensor(packed.positions)
    runs = ((image, torch.tensor(list(tokens))) for image, tokens in itertools.groupby(range(len(packed)), image_at))
    return [(image, tokens, positions[tokens] - image.start) for image, tokens in runs if image]


def _following_placeholders(is_placeholder: list[bool]) -> Tensor:
    """Count for each placeholder those that follow it without a break."""
    runs = ((kind, len(list(run))) for kind, run in itertools.groupby(is_placeholder))
    return torch.tensor([left * kind for kind, length in runs for left in reversed(range(length))])


def _shift_after(features: Features) -> int:
    assert features.positions is not None
    return int(features.positions.max()) + 1 - len(features.ids)


def _bidirectional_layers(model: Any) -> list[str]:
    """Find the kinds of layer in which an image's tokens see each other, from the model's masks for two of them."""
    if not hasattr(model, "create_masks_for_generate"):
        return []
    config = copy.deepcopy(model.config)
    config._attn_implementation = "eager"
    kinds = dict.fromkeys(("token_type_ids", "mm_token_type_ids"), torch.ones(1, 2, dtype=torch.int64))
    masks = model.create_masks_for_generate(config, torch.zeros(1, 2, 1), None, None, None, **kinds)
    return [kind for kind, mask in masks.items() if not mask.any()] if isinstance(masks, dict) else []
