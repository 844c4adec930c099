"""The whole config, and its sections that have no file of their own. docs/config.md is generated from these classes."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tandem.config.cluster import ClusterConfig, SlurmConfig
from tandem.config.data import DataConfig
from tandem.config.generator import GeneratorConfig
from tandem.config.model import LoraConfig, ModelConfig
from tandem.config.rewards import RewardConfig
from tandem.config.rollout import RolloutConfig
from tandem.config.section import (
    MIN_TEMPERATURE,
    Code,
    Count,
    CountOrZero,
    Decay,
    LocalPath,
    Location,
    NonNegative,
    Positive,
    Probability,
    Section,
    SmallCount,
    Steps,
    Temperature,
    Threshold,
    ThresholdOrZero,
)
from tandem.config.trainer import TrainerConfig
from tandem.errors import did_you_mean

LENGTHS = ("steps", "epochs", "updates")  # the keys of [run] that can give its length
MAX_SAMPLES = 2**22  # in one step
LOSS_NAMES = ("dapo", "grpo", "dr_grpo", "bnpo", "luspo", "cispo", "sapo", "vespo")
ScheduleName = Literal[
    "constant", "linear", "cosine", "cosine_with_restarts", "cosine_with_min_lr", "cosine_warmup_with_min_lr",
    "polynomial", "inverse_sqrt", "warmup_stable_decay", "reduce_lr_on_plateau", "greedy",
]  # fmt: skip
EVALUATED_SCHEDULES = ("reduce_lr_on_plateau", "greedy")


class AlgorithmConfig(Section):
    """The loss and the advantages."""

    loss: Code = "dapo"
    """Train with this [loss](algorithm.md#losses). Give its name in TRL, or your own as `file.py:name`."""
    advantage: Code = "episode"
    """Compute one [advantage](algorithm.md#advantages) for each `episode` or each `turn`, or call `file.py:name`."""
    beta: NonNegative = 0.0
    """The KL penalty has this weight. At 0, no reference model is loaded."""
    sync_ref_model: bool = False
    """If true, the KL reference follows the model. This needs `beta`, and does not work with LoRA."""
    ref_model_mixup_alpha: Annotated[float, Field(ge=0, le=1)] = 0.6
    """Each time it moves, the reference goes this share of the way towards the model."""
    ref_model_sync_steps: Threshold = 512
    """The reference moves after every so many optimizer updates."""
    iterations: SmallCount = 1
    """Each batch of samples is trained on this many times."""
    updates_per_batch: Count = 1
    """Each pass over a batch is split into this many optimizer updates."""
    epsilon: NonNegative = 0.2
    """The ratio of new to old probability is clipped below at `1 - epsilon`."""
    epsilon_high: NonNegative | None = None
    """The ratio is clipped above at 1 plus this, by default `epsilon`. For `cispo` it is the cap, by default 5."""
    delta: Positive | None = None
    """The ratio is capped at this, even where the advantage is negative."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """With `token`, each token has its own ratio. With `sequence`, each sample has one, as in GSPO."""
    mismatch_correction: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"] = (
        "token_truncate"
    )
    """If generator and trainer differ, each token or each sample is weighted by the ratio of their probabilities."""
    mismatch_cap: Positive = 3.0
    """If that weight is larger than this, `truncate` lowers it to this and `mask` sets it to 0."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Advantages are divided by the standard deviation of the rewards in the group, in the batch, or not at all."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """This says whether [several rewards](algorithm.md#several-rewards) are added or standardized first."""
    mask_truncated_completions: bool = False
    """If true, samples that were cut off at `max_new_tokens` are left out of the loss."""
    use_bias_correction_kl: bool = True
    """If true, the KL estimate is multiplied by the ratio of new to old probability."""
    sapo_temperature_pos: Temperature = 1.0
    """The `sapo` loss uses this temperature for positive advantages."""
    sapo_temperature_neg: Temperature = 1.05
    """The `sapo` loss uses this temperature for all other advantages."""
    vespo_k_pos: NonNegative = 2.0
    """The `vespo` loss raises the ratio to this power for advantages of 0 or more."""
    vespo_lambda_pos: NonNegative = 3.0
    """This says how fast the `vespo` weight falls at large ratios, for advantages of 0 or more."""
    vespo_k_neg: NonNegative = 3.0
    """The `vespo` loss raises the ratio to this power for negative advantages."""
    vespo_lambda_neg: NonNegative = 2.0
    """This says how fast the `vespo` weight falls at large ratios, for negative advantages."""
    entropy_coef: Annotated[float, Field(ge=-1e30, le=1e30)] = 0.0
    """The loss gives a bonus of this weight for the mean entropy of the tokens."""
    top_entropy_quantile: Annotated[float, Field(ge=0, le=1)] = 1.0
    """Train only on this share of the tokens, those with the highest entropy. It costs one more forward pass."""
    off_policy_mask_threshold: NonNegative | None = None
    """Drop a sample with a negative advantage once its mean log-probability has fallen by more than this."""

    @field_validator("sync_ref_model")
    @classmethod
    def _needs_a_reference(cls, syncs: bool, others: ValidationInfo) -> bool:
        if syncs and others.data.get("beta") == 0:
            raise ValueError("there is no reference to move while algorithm.beta is 0. Set that, or remove this")
        return syncs

    @field_validator("loss")
    @classmethod
    def _known_or_own(cls, name: str) -> str:
        if name not in LOSS_NAMES and ":" not in name:
            hint = did_you_mean(name, LOSS_NAMES) or f" Choose one of {', '.join(LOSS_NAMES)}, or 'file.py:name'"
            raise ValueError(f"there is no loss {name!r:.200}.{hint}")
        return name

    @field_validator("advantage")
    @classmethod
    def _known_or_own_advantage(cls, name: str) -> str:
        if name not in ("episode", "turn") and ":" not in name:
            raise ValueError(f"there is no advantage {name!r:.200}. Choose 'episode', 'turn' or 'file.py:name'")
        return name

    @model_validator(mode="after")
    def _turns_need_one_total(self) -> Self:
        if self.advantage != "episode" and self.multi_objective_aggregation != "sum_then_normalize":
            raise ValueError("`normalize_then_sum` works only with advantage = 'episode'; remove one of the two")
        return self

    @property
    def has_custom_loss(self) -> bool:
        """Whether the loss is the user's own."""
        return self.loss not in LOSS_NAMES

    @property
    def updates_per_step(self) -> int:
        """The optimizer updates that one batch of samples gives."""
        return self.iterations * self.updates_per_batch


class TeacherConfig(Section):
    """A frozen model to [distil](algorithm.md#a-teacher) from, on the policy's own samples."""

    name: Location | None = None
    """This model is the [teacher](algorithm.md#a-teacher). The default is the model as it was before training."""
    revision: str = "main"
    """Use this branch, tag or commit of a teacher on the hub."""
    weight: Annotated[float, Field(ge=-1e12, le=1e12)] = 1.0
    """A token's advantage gains this number times the teacher's log-probability minus the model's."""
    hint_column: str | None = None
    """The teacher alone reads the text in this column, after the prompt."""


class OptimizerConfig(Section):
    """AdamW and its schedule."""

    lr: NonNegative = 1e-6
    """AdamW uses this learning rate at the peak of the schedule."""
    schedule: ScheduleName = "constant"
    """After the warm-up, the learning rate follows this [schedule](algorithm.md#learning-rate-schedules)."""
    schedule_args: dict[str, Any] = {}
    """Pass these keyword arguments to the schedule, such as `min_lr_rate = 0.1`."""
    schedule_metric: str = "eval/reward"
    """The schedules `reduce_lr_on_plateau` and `greedy` follow this metric."""
    warmup_steps: ThresholdOrZero = 0
    """The learning rate rises from 0 over this many optimizer updates."""
    beta1: Decay = 0.9
    """AdamW's running mean of the gradient decays by this factor."""
    beta2: Decay = 0.999
    """AdamW's running mean of the squared gradient decays by this factor."""
    eps: Positive = 1e-8
    """AdamW adds this to its denominator."""
    weight_decay: NonNegative = 0.0
    """AdamW applies this weight decay to matrices, but not to biases and norms."""
    max_grad_norm: NonNegative = 1.0
    """The gradient is clipped to this norm. 0 turns clipping off."""

    @property
    def follows_evaluations(self) -> bool:
        """Whether the schedule sets the rate from the results of evaluations."""
        return self.schedule in EVALUATED_SCHEDULES

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        if self.schedule == "constant" and self.schedule_args:
            raise ValueError("a constant schedule takes no `schedule_args`; remove them, or set `schedule`")
        if self.follows_evaluations and self.warmup_steps:
            raise ValueError(f"{self.schedule} has no warm-up; remove `warmup_steps`")
        return self


class EvalConfig(Section):
    """How held-out prompts are sampled and scored."""

    samples: SmallCount = 1
    """Each held-out prompt gets this many samples."""
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    """Evaluate at this temperature. 0 always takes the likeliest token."""
    top_p: Probability | None = None
    """Evaluation uses this in place of `rollout.top_p`."""
    top_k: CountOrZero | None = None
    """Evaluation uses this in place of `rollout.top_k`."""
    max_new_tokens: Count | None = None
    """Evaluation uses this in place of `rollout.max_new_tokens`."""
    max_prompts: Threshold | None = None
    """Evaluate only on this many rows from the start of each source. By default all rows are used."""
    reward: str | None = None
    """The reward with this name decides pass@k and `best/`, without its weight. By default the total does."""
    pass_reward: Annotated[float, Field(ge=-1e30, le=1e30)] = 1.0
    """For pass@k, a sample passes if its reward is at least this."""
    keep_best: bool = True
    """If true, the model with the best evaluation is kept in `best/`."""

    @property
    def deciding_metric(self) -> str:
        """The metric that chooses `best/`."""
        return f"eval/rewards/{self.reward}/mean" if self.reward else "eval/reward"

    @field_validator("temperature")
    @classmethod
    def _zero_or_usable(cls, temperature: float) -> float:
        if 0 < temperature < MIN_TEMPERATURE:
            raise ValueError(f"should be 0 or at least {MIN_TEMPERATURE}")
        return temperature


class RunConfig(Section):
    """The run's folder, length, seed and records."""

    dir: LocalPath | None = None
    """The run is written to this folder. The default is `runs/` followed by the name of the config file."""
    steps: Steps | None = None
    """Train for this many steps. Set only one of `steps`, `epochs` and `updates`. The default is one epoch."""
    epochs: Annotated[float, Field(ge=1e-6, le=1e9)] | None = None
    """Train for this many passes over the data."""
    updates: Steps | None = None
    """Train for this many optimizer updates. The last step may be cut short."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """This seed decides the order of the data, the samples and the initial LoRA weights."""
    eval_every: Threshold | None = None
    """Evaluate after every so many steps. With `data.eval`, Tandem always evaluates at the start and the end."""
    checkpoint_every: Threshold = 10
    """Write a checkpoint after every so many steps. One is also written when the run ends or is stopped."""
    keep_checkpoints: ThresholdOrZero = 2
    """Keep this many of the newest checkpoints. With 0 none is written, so a stopped run starts over."""
    report_to: list[Literal["tensorboard", "wandb"]] = []
    """Also send the metrics to these trackers, which may be `tensorboard` and `wandb`."""
    save_rollouts: bool = True
    """If true, every sample is written to `rollouts/` or `evals/`. Rebuilding a step needs these files."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The trainer uses this many CPU threads. By default PyTorch chooses."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        lengths = [key for key in LENGTHS if getattr(self, key) is not None]
        if len(lengths) > 1:
            raise ValueError(f"`{lengths[0]}` and `{lengths[1]}` both set the length of the run; keep one")
        return self


class Config(Section):
    """A whole run."""

    model: ModelConfig
    lora: LoraConfig | None = None
    data: DataConfig = DataConfig()
    rewards: list[RewardConfig] = []
    teacher: TeacherConfig | None = None
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    trainer: TrainerConfig = TrainerConfig()
    generator: GeneratorConfig = GeneratorConfig()
    cluster: ClusterConfig = ClusterConfig()
    slurm: SlurmConfig | None = None
    eval: EvalConfig = EvalConfig()
    run: RunConfig = RunConfig()

    @property
    def has_token_advantages(self) -> bool:
        """Whether the tokens of one sample may differ in their advantage."""
        return self.teacher is not None or self.algorithm.advantage != "episode"

    @property
    def teacher_model(self) -> ModelConfig | None:
        """The settings with which to load a teacher that is another model."""
        if not (self.teacher and self.teacher.name):
            return None
        kernels: Literal["stock", "auto"] = "stock" if self.model.kernels == "stock" else "auto"
        shared = self.model.model_dump(include={"dtype", "processor_args"})
        return ModelConfig(name=self.teacher.name, revision=self.teacher.revision, kernels=kernels, **shared)

    def with_model(self, **settings: str | bool) -> Self:
        """A copy with other values in `[model]`. A config is never changed once it has been checked."""
        return self.model_copy(update={"model": self.model.model_copy(update=settings)})

    def with_trainer(self, **settings: Any) -> Self:
        """A copy with other values in `[trainer]`."""
        return self.model_copy(update={"trainer": self.trainer.model_copy(update=settings)})

    def with_micro_batch_tokens(self, tokens: int) -> Self:
        """A copy in which `trainer.micro_batch_tokens`, if it is `auto`, is this number."""
        return self.with_trainer(micro_batch_tokens=tokens) if self.trainer.micro_batch_tokens == "auto" else self

    @model_validator(mode="after")
    def _check_advantages(self) -> Self:
        if self.rollout.group_size == 1 and (self.teacher is None or self.rollout.resample_rounds):
            raise ValueError("rollout.group_size: rewards are compared within a group, so it must be at least 2")
        if self.has_token_advantages:
            needs = "needs one advantage for each sample, which [teacher] and algorithm.advantage do not give"
            if self.algorithm.loss == "vespo":
                raise ValueError(f"algorithm.loss: vespo {needs}. Choose another loss")
            if self.algorithm.importance_sampling_level == "sequence":
                raise ValueError(f"algorithm.importance_sampling_level: 'sequence' {needs}. Set it to 'token'")
        return self

    @model_validator(mode="after")
    def _check_samples_per_step(self) -> Self:
        samples = self.rollout.prompts_per_step * self.rollout.group_size
        if samples > MAX_SAMPLES:
            raise ValueError(f"rollout.prompts_per_step times rollout.group_size is over {MAX_SAMPLES:,}; lower one")
        if self.algorithm.updates_per_batch > samples:
            raise ValueError(f"algorithm.updates_per_batch is more than the {samples} samples of a step; lower it")
        return self
