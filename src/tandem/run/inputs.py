"""The first phase of a start: all that the user brings is opened and checked before PyTorch is even imported."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tandem.config.locations import check_model
from tandem.config.schema import Config
from tandem.data import Mix, RunStart, open_mix
from tandem.data.chat_file import read_chat_template
from tandem.errors import InputError, did_you_mean
from tandem.launch.cluster.head import Head
from tandem.launch.devices import place
from tandem.launch.ranks import Ranks
from tandem.model.sharding.limits import NEEDS_ADAPTERS, check_quantized
from tandem.monitor.status_lines import StatusLines
from tandem.rewards.batch import ENVIRONMENTS
from tandem.rewards.scorer import Reward, Scorer
from tandem.rollout.agents.loading import AgentCode, load_agent_code
from tandem.servers.checks import check_generator, check_settings
from tandem.system import status
from tandem.system.storage import naming_a_full_disk
from tandem.types import ImageFile, Placement, TrainerState

Needs = Literal["train", "eval"] | None  # the data that a command cannot do without; with None, no data or reward
NO_REWARD = 'rewards: at least one is required. Add [[rewards]] with function = "rewards.py:name".'


@dataclass(frozen=True)
class Supplied:
    """Python objects that take the place of what the config names."""

    rewards: Sequence[Reward] | None = None
    train_data: Any = None
    eval_data: Any = None
    model: Any = None
    tokenizer: Any = None
    reference_model: Any = None
    agent_code: AgentCode | None = None
    rollout_func: Callable[[Any], Any] | None = None  # given the learner, it makes a `RolloutRunner`
    processor: Any = None  # a script's own; its model has it too
    images: Sequence[ImageFile] | None = None  # of `tandem generate`

    def names(self) -> list[str]:
        """The fields that are set."""
        return [name for name, value in vars(self).items() if value is not None]


@dataclass(frozen=True)
class Inputs:
    """A config with its data and rewards, checked."""

    config: Config
    supplied: Supplied
    train_rows: Mix | None
    eval_rows: Mix | None
    scorer: Scorer
    agent_code: AgentCode
    needs: Needs

    @property
    def has_images(self) -> bool:
        """Whether the prompts that are known so far have any."""
        return bool(self.supplied.images) or any(mix.has_images for mix in (self.train_rows, self.eval_rows) if mix)


@dataclass(frozen=True)
class Processes:
    """Who will run where on this machine, and the trainer's other ranks, which have not started yet."""

    placement: Placement
    ranks: Ranks


@contextmanager
def prepare(
    config: Config, supplied: Supplied, needs: Needs, head: Head | None = None
) -> Iterator[tuple[Inputs, Processes]]:
    """Check all that a command needs to run on this machine, or on the cluster of which it is the `head`."""
    placement = head.placement if head else place(config)
    (check_settings if placement.remote else check_generator)(config)  # generator nodes look for the engine themselves
    saves = needs == "train" and config.run.keep_checkpoints
    shared_folder = Path(str(config.run.dir)) if saves else None
    processes = config.trainer.parallel.processes
    with (
        naming_a_full_disk(Path(config.run.dir or ".")),
        StatusLines(stderr=needs != "train"),
        Ranks(processes, placement.trainer, config.cluster.rank_timeout, head, shared_folder) as ranks,
        open_inputs(config, supplied, needs) as inputs,
    ):
        yield inputs, Processes(placement, ranks)


@contextmanager
def open_inputs(config: Config, supplied: Supplied, needs: Needs) -> Iterator[Inputs]:
    """Open the data and the rewards, and check them against each other. The rewards' workers end with the block."""
    code = load_agent_code(config.rollout, supplied.agent_code)
    has_data = supplied.train_data is not None or config.data.train is not None
    # One environment can set the tasks by itself, if the run's length does not depend on data.
    needs_data = has_data or not (callable(code.environment) and (config.run.steps or config.run.updates))
    train_rows = _open_rows(config, "train", supplied, needs) if needs == "train" and needs_data else None
    eval_rows = _open_rows(config, "eval", supplied, needs) if needs else None
    rewards = [] if needs is None else config.rewards if supplied.rewards is None else supplied.rewards
    if needs and not rewards and not (code.agent or code.environment or config.teacher):
        raise InputError(NO_REWARD)
    if config.model.quantize and needs == "train":
        if not config.lora and supplied.model is None:
            raise InputError(NEEDS_ADAPTERS)
        check_quantized(config.trainer)
    if supplied.model is None:
        check_model("model.name", config.model.name, config.model.revision)
    read_chat_template(config.data)
    with Scorer(rewards, config.data.chat_template_args, config.rollout.on_failure, bool(config.teacher)) as scorer:
        inputs = Inputs(config, supplied, train_rows, eval_rows, scorer, code, needs)
        _check_rewards(inputs)
        yield inputs


@status.doing("checking the rewards against the data")
def _check_rewards(inputs: Inputs) -> None:
    """See that each source has a reward, each reward its columns, and `eval.reward` something to score."""
    config = inputs.config
    scorer = inputs.scorer
    code = inputs.agent_code
    episodes_score = bool(code.agent or code.environment)
    parts = [part for mix in (inputs.train_rows, inputs.eval_rows) if mix for part in mix.parts]
    unopened = config.data.train if inputs.needs != "train" and isinstance(config.data.train, list) else []
    scorer.check_sources(sorted({part.name for part in parts if part.name} | {source.name for source in unopened}))
    for part in parts:
        if not scorer.names_for(part.name) and not episodes_score and not config.teacher:
            fix = f"Add {part.name!r} to" if part.name else "Give it a `name`, in a list of sources, and add that to"
            raise InputError(f"{part.rows.name}: no reward scores its rows. {fix} the `sources` of a reward.")
        also_supplied = None if inputs.supplied.rollout_func else [ENVIRONMENTS] * bool(code.environment)
        scorer.check_data(part.rows, also_supplied, part.name)
    if (chosen := config.eval.reward) and inputs.eval_rows and (chosen in scorer.names or not episodes_score):
        names = dict.fromkeys(name for part in inputs.eval_rows.parts for name in scorer.names_for(part.name))
        if chosen not in names:
            hint = did_you_mean(chosen, names) or f" Choose one of {', '.join(names)}."
            raise InputError(f"eval.reward: no reward named {chosen!r} scores data.eval.{hint}")


@status.doing("reading the data")
def _open_rows(config: Config, split: Literal["train", "eval"], supplied: Supplied, needs: Needs) -> Mix | None:
    given = supplied.train_data if split == "train" else supplied.eval_data
    source = getattr(config.data, split) if given is None else given
    if source is None and split == needs:
        raise InputError(
            f'data.{split}: is required. Name a file, a folder or a hub data set: {split} = "{split}.jsonl".'
        )
    has_environment = bool(supplied.agent_code and supplied.agent_code.environment)  # as in TRL, it may set the task
    state = initial_state(config, prompts=1)
    prompts = state.total_steps * config.rollout.prompts_per_step if config.run.steps or config.run.updates else None
    start = RunStart(config.run.seed, state, prompts, config.eval.max_prompts)
    return None if source is None else open_mix(source, config.data, split, not has_environment, start)


def initial_state(config: Config, prompts: int) -> TrainerState:
    """The state before the first step, for training data with so many prompts in an epoch."""
    run = config.run
    updates_per_step = config.algorithm.updates_per_step
    steps = run.steps or math.ceil(round((run.epochs or 1) * prompts / config.rollout.prompts_per_step, 9)) or 1
    updates = run.updates or steps * updates_per_step
    return TrainerState(total_steps=math.ceil(updates / updates_per_step), max_steps=updates)
