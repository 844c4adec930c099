"""Divides a batch into optimizer updates, each with its rows and with what its loss is divided by."""

from collections.abc import Sequence
from dataclasses import dataclass

from tandem.config.schema import AlgorithmConfig
from tandem.types import Episode, Group, TrainRow, Tree, samples_of, trees_of


@dataclass(frozen=True)
class UpdateSize:
    """What the sums of an update are divided by."""

    samples: float  # the batch's total, divided by its number of updates
    tokens: float  # likewise, of the tokens in the loss
    max_new_tokens: int
    own_tokens: int  # in the loss of this update
    advantaged_samples: int  # of this update's samples in the loss, those with an advantage that is not 0
    entropy_tokens: int  # of `own_tokens`, those that the entropy mask keeps


@dataclass(frozen=True)
class Update:
    """All that the trainer gets for one optimizer update. It knows nothing of rewards or turns."""

    trees: list[Tree]
    size: UpdateSize
    episode_lengths: dict[TrainRow, int]  # the loss tokens of the whole episode that a row is from
    index: int  # among the updates of its step
    lags: bool  # the batch was sampled by the weights of an earlier step
    is_skipped: bool  # an outage has left it nothing to learn from, so it must move no weight

    @property
    def is_on_policy(self) -> bool:
        """Whether the present weights are the ones that sampled its rows."""
        return not self.lags and not self.index


def updates_of(groups: Sequence[Group], config: AlgorithmConfig, max_new_tokens: int, version: int) -> list[Update]:
    """Cut the samples into `updates_per_batch` parts, repeated `iterations` times. `version` is that of the weights."""
    samples = samples_of(groups)
    count = config.updates_per_batch
    lengths = {sample: sum(sum(row.loss_mask) for row in sample.rows) for sample in samples}
    lags = any(row.weight_version != version for tree in trees_of(groups) for row in tree)

    def update(index: int, part: set[Episode]) -> Update:
        own_tokens = max(1, sum(lengths[sample] for sample in part))
        advantaged = sum(bool(lengths[each]) and any(any(row.advantages) for row in each.rows) for each in part)
        size = UpdateSize(
            samples=max(1, sum(not sample.skipped for sample in samples)) / count,
            tokens=max(1, sum(lengths.values())) / count,
            max_new_tokens=max_new_tokens,
            own_tokens=own_tokens,
            advantaged_samples=max(1, advantaged),
            entropy_tokens=own_tokens,
        )
        scored = [sample for sample in part if not sample.skipped]
        # An episode that failed never reached the rewards, so it does not show that they were up.
        is_skipped = len(scored) < len(part) and not advantaged and all(sample.failure for sample in scored)
        trees = trees_of(Group(group.prompt, [each for each in group.samples if each in part]) for group in groups)
        return Update(trees, size, {row: lengths[each] for each in part for row in each.rows}, index, lags, is_skipped)

    parts = [samples[len(samples) * index // count : len(samples) * (index + 1) // count] for index in range(count)]
    return [update(index, set(part)) for index, part in enumerate(parts * config.iterations)]


def affects_gradient(row: TrainRow, config: AlgorithmConfig) -> bool:
    """Whether a row must be run. Most losses get nothing from a row whose advantages are all 0."""
    needs_no_advantage = config.beta > 0 or config.entropy_coef != 0 or config.has_custom_loss
    return any(row.loss_mask) and (any(row.advantages) or needs_no_advantage)
