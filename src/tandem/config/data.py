"""The `[data]` section of the config."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from tandem.config.section import LocalPath, Section, Threshold
from tandem.config.sources import Sources, check_names


class DataConfig(Section):
    """Where the rows come from, and how each becomes a prompt."""

    train: Sources | None = None
    """Train on this file, folder, hub data set or [function](data.md#data-that-changes), or on a list of them."""
    eval: Sources | None = None
    """Evaluate on this held-out data. It has the same forms and keys as `train`."""
    subset: str | None = None
    """Use this configuration of a hub data set, such as `main` for `openai/gsm8k`."""
    train_split: str = "train"
    """Train on this split, if `train` has several."""
    eval_split: str = "test"
    """Evaluate on this split, if `eval` has several."""
    train_revision: str | None = None
    """Use this branch, tag or commit if `train` is a hub data set. The default is its main branch."""
    eval_revision: str | None = None
    """Use this branch, tag or commit if `eval` is a hub data set. The default is its main branch."""
    encoding: str | None = None
    """Read text files in this encoding if they are not Unicode. The default is Windows-1252, with a warning."""
    prompt_column: str = "prompt"
    """This column holds the prompt, as text or as a list of chat messages."""
    prompt_template: str | None = None
    """Build the prompt from columns with this [template](data.md#templates), such as `"Solve: {question}"`."""
    system_prompt: str | None = None
    """Add this system message to every prompt that has none."""
    chat: Literal["auto"] | bool = "auto"
    """If true, a text prompt becomes a user's message. With `auto` it does if the tokenizer has a chat template."""
    chat_template: LocalPath | None = None
    """Use the chat template in this Jinja file instead of the tokenizer's. The saved models get it too."""
    chat_template_args: dict[str, Any] = {}
    """Pass these variables to the chat template, such as `enable_thinking = false`."""
    shuffle: bool = True
    """If true, each epoch visits the rows in a new order, which depends on `run.seed`."""
    max_prompt_tokens: Threshold | None = None
    """A prompt may have this many tokens. The default is the model's context minus `rollout.max_new_tokens`."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """This says what happens to a longer prompt. `truncate` keeps its end."""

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
