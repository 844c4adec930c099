"""Compares a prompt that has an image with `transformers`, because both of Tandem's sides could agree and be wrong."""

import inspect
from dataclasses import replace
from typing import Any

import torch

from tandem.errors import Unsupported
from tandem.model.image_inputs import Vision
from tandem.model.loaded import loaded
from tandem.model.lora import without_wrapper
from tandem.model.policy import Backend
from tandem.model.tower import Tower
from tandem.model.trials import compare, transformers_logits, trial_policy
from tandem.types import ImageFile, Tokens, TrainRow

WIDTH, HEIGHT = 224, 56  # few tiles for a processor that cuts images up, and several rows for one that does not


@torch.no_grad()
def check_with_image(model: Any, backend: Backend) -> None:
    """Raise `Unsupported` unless the logits after an image are those of `transformers`."""
    if not backend.packed:
        raise Unsupported("it runs unpacked")
    policy = trial_policy(model, replace(backend, dtype=torch.float32))
    policy.vision = Vision(Tower(policy.sharded, torch.float32))
    processor = loaded(model).processor
    noise = torch.randint(256, (HEIGHT * WIDTH * 3,), generator=torch.Generator().manual_seed(0))
    file = ImageFile.of(f"P6 {WIDTH} {HEIGHT} 255\n".encode() + bytes(noise.tolist()))
    ids = [3, 1, *processor.inputs([file])["input_ids"][0].tolist(), 4, 1]
    row = TrainRow(processor.locate(ids, [file]), [5, 9, 2])
    expected = transformers_logits(model, row, **image_arguments(model, row.whole))
    logits = backend.transform(policy.logits(policy.hidden_states([[row]])))
    compare("logits after an image", logits, expected, "transformers")


def image_arguments(model: Any, tokens: Tokens) -> dict[str, Any]:
    """Return what the unmodified model needs besides the ids, to read all of these tokens but the last."""
    if not tokens.images:
        return {}
    processor = loaded(model).processor
    inputs = dict(processor.inputs([image.file for image in tokens.images]))
    kinds = (torch.tensor([tokens.ids[:-1]]) == processor.placeholder).long()
    inputs |= {name: kinds for name in inputs if name.endswith("token_type_ids")}
    taken = inspect.signature(without_wrapper(model).forward).parameters.keys() - {"input_ids", "attention_mask"}
    return {name: value.to(model.device) for name, value in inputs.items() if name in taken}
