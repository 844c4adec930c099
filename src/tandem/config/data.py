"""The `[data]` section of the config."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from tandem.config.section import LocalPath, Section, Threshold
from tandem.config.sources import Sources, check_names


class DataConfig(Section):
    """Where the rows come from, and how each becomes a prompt."""

    train: Sources | None = None
    """A file, a folder, a hub name, a [function](data.md#data-that-changes), or a list of such sources to mix."""
    eval: Sources | None = None
    """Held-out data, in the same forms. Each source of a list is scored by itself too."""
    subset: str | None = None
    """The configuration of a hub data set, such as `main` for `openai/gsm8k`."""
    train_split: str = "train"
    """The split to train on, where `train` has several."""
    eval_split: str = "test"
    """The split to evaluate on, where `eval` has several."""
    train_revision: str | None = None
    """The branch, tag or commit of `train`, where it is a hub data set. Unset: its main branch."""
    eval_revision: str | None = None
    """The same for `eval`."""
    encoding: str | None = None
    """The encoding of text files that are not UTF-8. Unset: UTF-16, UTF-32 and Windows-1252 are detected."""
    prompt_column: str = "prompt"
    """The column that holds the prompt: text, or a list of chat messages."""
    prompt_template: str | None = None
    """Builds the prompt from columns instead, as in `"Solve: {question}"`."""
    system_prompt: str | None = None
    """A system message for every prompt that has none."""
    chat: Literal["auto"] | bool = "auto"
    """Whether text becomes a user turn; `auto` says yes where the tokenizer has a chat template."""
    chat_template: LocalPath | None = None
    """A Jinja file whose template replaces the tokenizer's, also in the saved models."""
    chat_template_args: dict[str, Any] = {}
    """Extra variables for the chat template, such as `enable_thinking = false`."""
    shuffle: bool = True
    """Visit the rows in a new seeded order each epoch."""
    max_prompt_tokens: Threshold | None = None
    """The longest prompt. Unset: the model's context less `rollout.max_new_tokens`."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What happens to longer prompts, which are counted before step 1. `truncate` keeps their end."""

    @field_validator("train", "eval")
    @classmethod
    def _distinct_names(cls, sources: Any) -> Any:
        if isinstance(sources, list):
            check_names([source.name for source in sources])
        return sources

    @model_validator(mode="after")
    def _one_chat_template(self) -> Self:
        if self.chat_template and "chat_template" in self.chat_template_args:
            raise ValueError("`chat_template` and `chat_template_args.chat_template` both give a template; keep one")
        return self
