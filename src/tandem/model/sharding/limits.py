"""Which tensor-parallel degrees a model can take, from its config alone."""

import math
from typing import Any

from tandem.errors import InputError


def tensor_degrees(architecture: Any) -> list[int]:
    """Those that divide both head counts; only 1 for a model without a tensor-parallel plan."""
    text = architecture.get_text_config()
    heads = getattr(text, "num_attention_heads", None)
    if not getattr(text, "base_model_tp_plan", None) or not isinstance(heads, int):
        return [1]
    common = math.gcd(heads, getattr(text, "num_key_value_heads", None) or heads)
    return [degree for degree in range(1, common + 1) if common % degree == 0]


def check_tensor_degree(key: str, degree: int, name: str, architecture: Any) -> None:
    degrees, text = tensor_degrees(architecture), architecture.get_text_config()
    if degree in degrees:
        return
    if not getattr(text, "base_model_tp_plan", None):
        raise InputError(
            f"{key}: {name} ({text.model_type}) has no tensor-parallel plan in transformers. Set it to 1; "
            "trainer.parallel.shard divides any model."
        )
    nearest = min(degrees, key=lambda valid: (abs(valid - degree), -valid))
    raise InputError(
        f"{key}: {degree} does not divide the attention heads and key-value heads of {name}. "
        f"The nearest that does is {nearest}."
    )
