"""A sequence-classification model as a reward, applied as TRL does."""

import sys
from typing import Any

from tandem.config.model import ModelConfig
from tandem.errors import InputError
from tandem.system import status

BATCH_TOKENS = 4096  # in one pass on a GPU, with the padding
SHORTEST_ROW = 128


class RewardModel:
    """Scores each prompt and completion with the first logit of a model."""

    def __init__(
        self, key: str, model: Any, tokenizer: Any, template_args: dict[str, Any], revision: str = "main"
    ) -> None:
        """`model` is a module, or a name to load at the first batch."""
        self._key = key
        self._revision = revision
        self._model = model
        self._tokenizer = tokenizer
        self._template_args = template_args
        self._settings = ModelConfig(name=key)
        self._pad_id: int | None = None
        self._context: int | None = None
        self._is_ready = False

    def compute_like(self, policy: ModelConfig) -> None:
        """On a GPU, compute in the type that the policy does."""
        self._settings = policy

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        if not self._is_ready:
            try:
                self._prepare()
            except (OSError, ValueError) as error:
                raise InputError(f"{self._key}: cannot load the reward model: {error}") from error
            self._is_ready = True
        return self._score(prompts, completions)

    @status.doing("loading the reward model")
    def _prepare(self) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        if isinstance(self._model, str):
            model, report = AutoModelForSequenceClassification.from_pretrained(
                self._model, revision=self._revision, dtype=self._compute_dtype(), output_loading_info=True
            )
            if missing := report["missing_keys"]:
                raise ValueError(
                    f"{self._model} has no weights for {min(missing)}, so its scores would be random. "
                    "Name a model that was trained for sequence classification."
                )
            self._model = model.cuda() if torch.cuda.is_available() else model
        config = getattr(self._model, "config", None)
        if self._tokenizer is None:
            if not (source := getattr(config, "name_or_path", "")):
                raise ValueError("it was not loaded from a folder or the hub, so pass its tokenizer with it.")
            self._tokenizer = AutoTokenizer.from_pretrained(source, revision=self._revision)
        if config is not None and hasattr(config, "get_text_config"):
            # The score is read at the last token that is not padding, and TRL pads with EOS for want of a pad token.
            pad = self._tokenizer.pad_token_id
            self._pad_id = self._tokenizer.eos_token_id if pad is None else pad
            self._context = getattr(config.get_text_config(), "max_position_embeddings", None)
            config.get_text_config().pad_token_id = self._pad_id
            config.get_text_config().use_cache = False
        self._model.eval()

    def _score(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        import torch

        from tandem.system.threads import one_thread

        texts = [self._encode(one + other) for one, other in zip(prompts, completions, strict=True)]
        device = next(self._model.parameters()).device
        with one_thread(), torch.inference_mode():
            if device.type != "cuda":  # one text at a time: batches gain little here, and threads change the bits
                return [self._model(**inputs.to(device)).logits[0, 0].item() for inputs in texts]
            with torch.autocast("cuda", torch.bfloat16, enabled=self._compute_dtype() == torch.bfloat16):
                return self._score_in_batches(texts, device)

    def _encode(self, text: Any) -> Any:
        if not isinstance(text, str):
            text = self._tokenizer.apply_chat_template(text, tokenize=False, **self._template_args)
        return self._tokenizer(text=[text], return_tensors="pt", add_special_tokens=False)

    def _score_in_batches(self, texts: list[Any], device: Any) -> list[float]:
        """Score texts in padded batches. A text's length alone decides its batch's shape, and so its score's bits."""
        import torch
        import torch.nn.functional as F

        by_shape: dict[tuple[int, int], list[int]] = {}
        for index, inputs in enumerate(texts):
            by_shape.setdefault(self._batch_shape(inputs["input_ids"].shape[1]), []).append(index)
        scores = torch.empty(len(texts), device=device)
        order: list[int] = []
        for (rows, width), indices in by_shape.items():
            for start in range(0, len(indices), rows):
                chosen = indices[start : start + rows]
                filled = [texts[index] for index in chosen + chosen[:1] * (rows - len(chosen))]
                batch = {}
                for name in filled[0]:
                    padding = self._pad_id if name == "input_ids" else 0
                    padded = [F.pad(text[name], (0, width - text[name].shape[1]), value=padding) for text in filled]
                    batch[name] = torch.cat(padded).to(device)
                scores[len(order) : len(order) + len(chosen)] = self._model(**batch).logits[: len(chosen), 0]
                order += chosen
        return [score for _, score in sorted(zip(order, scores.tolist(), strict=True))]

    def _batch_shape(self, length: int) -> tuple[int, int]:
        """Choose a batch's rows and width. Every row gets some padding, or the batch would take other kernels."""
        step = max(SHORTEST_ROW, 1 << length.bit_length() >> 2)
        width = min((length // step + 1) * step, self._context or sys.maxsize)
        if self._pad_id is None or width <= length:
            return 1, length
        return max(1, BATCH_TOKENS // width), width

    def _compute_dtype(self) -> Any:
        import torch

        from tandem.model.gpu_support import compute_dtype

        return compute_dtype(self._settings, on_gpu=True) if torch.cuda.is_available() else torch.float32
