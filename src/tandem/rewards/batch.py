"""The completions of one step, as the keywords of TRL's convention."""

import copy
import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from tandem.rewards.calls import LOGGERS, RewardCall
from tandem.rewards.signature import Signature
from tandem.rewards.text import THINKING_CLOSES
from tandem.system.images import decode_image
from tandem.types import Episode, ImageFile, TrainerState

SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", *LOGGERS)
ENVIRONMENTS = "environments"  # supplied too, in a run that has them, to the rewards in its own process

_decoded = functools.lru_cache(maxsize=8)(decode_image)  # the samples of a group follow each other


@dataclass(frozen=True)
class ScoringBatch:
    """The samples that a reward is to score."""

    items: list[Episode]
    columns: list[str]
    state: TrainerState
    seed: int
    reopens_thinking: bool = False  # the reward must see it if thinking that the prompt opened never ends

    def __len__(self) -> int:
        return len(self.items)

    def select(self, indices: Iterable[int]) -> Self:
        """The batch with only these samples."""
        return replace(self, items=[self.items[index] for index in indices])

    def as_call(self, signature: Signature, extra: dict[str, Any]) -> RewardCall:
        """The call of a function on this batch: what it takes, copied so that it may change it, and `extra`."""
        lists: dict[str, list[Any]] = {
            "prompts": [sample.prompt.content for sample in self.items],
            "completions": [self._completion(sample) for sample in self.items],
            "completion_ids": [sample.ids for sample in self.items],
        }
        for name in self.columns:
            if name not in SUPPLIED:
                lists[name] = [sample.prompt.columns.get(name) for sample in self.items]
        everything = {**lists, "trainer_state": copy.copy(self.state)}
        keywords = {name: copy_data(value) for name, value in everything.items() if signature.takes(name)}
        return RewardCall(keywords | extra, len(self), self.seed, tuple(filter(signature.takes, LOGGERS)))

    def live_objects(self, signature: Signature) -> dict[str, Any]:
        """The further keywords for a function in this process."""
        if all(sample.environment is None for sample in self.items) or not signature.takes(ENVIRONMENTS):
            return {}
        return {ENVIRONMENTS: [sample.environment for sample in self.items]}

    def where(self, index: int) -> str:
        """Where a sample's row is, for messages."""
        return self.items[index].prompt.where or f"completion {index + 1} of the batch"

    def _completion(self, sample: Episode) -> Any:
        if self.reopens_thinking and sample.starts_in_thinking and not THINKING_CLOSES.search(sample.text):
            return f"<think>{sample.text}"
        if isinstance(sample.prompt.content, str):
            return sample.text
        return sample.messages or [{"role": "assistant", "content": sample.text}]


def copy_data(value: Any) -> Any:
    """Copy data, but not objects such as a client in a column. Unlike `deepcopy`, this parts the samples of a row."""
    if isinstance(value, ImageFile):  # TRL gives rewards PIL images
        return _decoded(value)
    if isinstance(value, dict):
        return {key: copy_data(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copy_data, value))
    return copy.deepcopy(value) if isinstance(value, set) or hasattr(value, "__array__") else value
