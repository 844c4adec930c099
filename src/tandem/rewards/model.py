"""A sequence-classification model as a reward, applied as TRL does."""

from typing import Any

from tandem.errors import InputError
from tandem.rewards.batch import ScoringBatch
from tandem.rewards.calls import Pending
from tandem.rewards.runners import InProcess
from tandem.system import status


class RewardModel(InProcess):
    """Scores each prompt and completion with the first logit of a model."""

    def __init__(self, key: str, model: Any, tokenizer: Any, template_args: dict[str, Any]) -> None:
        """`model` is a module, or a name to load at the first batch."""
        super().__init__(self._score)
        self._key = key
        self._model = model
        self._tokenizer = tokenizer
        self._template_args = template_args
        self._is_ready = False

    def score(self, batch: ScoringBatch) -> Pending:
        if not self._is_ready:
            try:
                self._prepare()
            except (OSError, ValueError) as error:
                raise InputError(f"{self._key}: cannot load the reward model: {error}") from error
            self._is_ready = True
        return super().score(batch)

    @status.doing("loading the reward model")
    def _prepare(self) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        if isinstance(self._model, str):
            model, report = AutoModelForSequenceClassification.from_pretrained(
                self._model, dtype="float32", output_loading_info=True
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
            self._tokenizer = AutoTokenizer.from_pretrained(source)
        if config is not None and hasattr(config, "get_text_config"):
            # The score is read at the last token that is not padding, and TRL pads with EOS for want of a pad token.
            pad = self._tokenizer.pad_token_id
            config.get_text_config().pad_token_id = self._tokenizer.eos_token_id if pad is None else pad
            config.get_text_config().use_cache = False
        self._model.eval()

    def _score(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        import torch

        from tandem.system.threads import one_thread

        # One text at a time on one thread: padding, batch shape and thread count all change the bits.
        with one_thread(), torch.inference_mode():
            return [self._logit(one + other) for one, other in zip(prompts, completions, strict=True)]

    def _logit(self, text: Any) -> float:
        if not isinstance(text, str):
            text = self._tokenizer.apply_chat_template(text, tokenize=False, **self._template_args)
        inputs = self._tokenizer(text=[text], return_tensors="pt", add_special_tokens=False)
        return self._model(**inputs.to(next(self._model.parameters()).device)).logits[0, 0].item()
