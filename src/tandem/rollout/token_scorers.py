"""The models that give each sampled token a log-probability: the KL reference and the teacher."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tandem.data import Encoder
from tandem.data.content import Content, template_options
from tandem.data.messages import joined
from tandem.errors import InputError, did_you_mean
from tandem.trainer.learner import Learner
from tandem.types import Episode, Group, Prompt, Tokens, select, trees_of


@dataclass(frozen=True)
class TokenScorer:
    """One of the learner's models, which stores its log-probabilities in the rows under its name."""

    learner: Learner
    name: str
    is_frozen: bool = True  # so it may score a batch ahead of that batch's step
    prompt_for: Callable[[Episode, Tokens], Tokens] | None = None  # changes the prompt that it reads before a row

    def score(self, groups: Sequence[Group], temperature: float) -> None:
        """Score the rows that are in the loss, unless that has been done."""
        episodes = {row: sample for group in groups for sample in group.samples for row in sample.rows}
        trees = select(trees_of(groups), lambda row: any(row.loss_mask) and self.name not in row.logprobs)
        prompts = [self.prompt_for(episodes[tree[0]], tree[0].prompt) for tree in trees] if self.prompt_for else []
        self.learner.add_logprobs(self.name, trees, temperature, prompts)


@dataclass(frozen=True)
class Hints:
    """Adds the text of a column to the end of a prompt's last message, for the teacher alone to read."""

    column: str
    encoder: Encoder

    def __call__(self, episode: Episode, prompt: Tokens) -> Tokens:
        """Change only the end of the tokens, since an episode may have put tools or a history before it."""
        asked = episode.prompt
        if not (hint := self._hint_of(asked)):
            return prompt
        content = asked.content
        hinted: Content
        if isinstance(content, str):
            hinted = f"{content}\n\n{hint}"
        else:
            hinted = [*content[:-1], content[-1] | {"content": joined(content[-1]["content"], f"\n\n{hint}")}]
        plain, longer = (self.encoder.encode(each, template_options(asked.columns)) for each in (content, hinted))
        shared = sum(itertools.takewhile(bool, map(operator.eq, plain, longer)))
        kept = len(prompt) - (len(plain) - shared)
        if prompt.ids[kept:] != plain[shared:]:
            raise InputError(
                f"teacher.hint_column: in an episode of {asked.where}, a chat does not end as its prompt does, so the "
                "hint has no place. Remove hint_column, or have the agent end each new chat with a user's message."
            )
        return replace(prompt, ids=prompt.ids[:kept] + longer[shared:])

    def _hint_of(self, prompt: Prompt) -> str:
        """Read a row's hint. An empty cell means that it has none."""
        if self.column not in prompt.columns:
            hint = did_you_mean(self.column, prompt.columns) or " Add it, empty where a row has no hint."
            raise InputError(f"teacher.hint_column: {prompt.where} has no column {self.column!r}.{hint}")
        value = prompt.columns[self.column]
        if not isinstance(value, str | int | float | None):
            raise InputError(f"teacher.hint_column: {prompt.where} has a {type(value).__name__} there. Give it text.")
        return "" if value is None else str(value)
