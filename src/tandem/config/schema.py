"""Every config key, with its type, default and meaning. docs/config.md is generated from these classes."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tandem.config.cluster import ClusterConfig, SlurmConfig
from tandem.config.generator import GeneratorConfig
from tandem.config.section import (
    MIN_TEMPERATURE,
    Count,
    CountOrZero,
    Decay,
    Location,
    NonNegative,
    Positive,
    Probability,
    Seconds,
    Section,
    SmallCount,
    SmallCountOrZero,
    Steps,
    Temperature,
    Threshold,
    ThresholdOrZero,
)
from tandem.config.sources import Sources, check_names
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


class ModelConfig(Section):
    """The model to train."""

    name: Location
    """A hub name or a folder, of a model or of a LoRA adapter."""
    revision: str = "main"
    """The hub branch, tag or commit."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The compute type; `auto` is float32 on a CPU and bfloat16 on a GPU. Trained weights stay float32."""
    quantize: Literal["nf4"] | None = None
    """With `[lora]`, hold the frozen linear layers in 4 bits (QLoRA). Unset: in the checkpoint's own type."""
    kernels: Literal["auto", "exact", "stock"] = "auto"
    """`auto` takes the exact kernels where they cover the model and pass the start-up check."""

    def dtype_on(self, *, gpu: bool) -> str:
        """The compute type on this kind of device, with `auto` resolved."""
        if self.dtype != "auto":
            return self.dtype
        return "bfloat16" if gpu else "float32"


class LoraConfig(Section):
    """Trains low-rank adapters instead of the weights."""

    rank: SmallCount = 16
    """The rank of each adapter."""
    alpha: Positive | None = None
    """Adapters are scaled by `alpha / rank`. Unset: twice the rank."""
    target_modules: list[str] | None = None
    """Names of the layers to adapt. Unset or `all-linear`: every linear layer but the output head."""

    @field_validator("target_modules", mode="before")
    @classmethod
    def _peft_spelling(cls, names: Any) -> Any:
        return None if names in ("all-linear", ["all-linear"]) else names


class DataConfig(Section):
    """Where the rows come from, and how each becomes a prompt."""

    train: Sources | None = None
    """A file, a folder or a hub name, or a list of sources to mix. Required, unless Python passes the data."""
    eval: Sources | None = None
    """Held-out data, in the same forms. Each source of a list is scored by itself too."""
    subset: str | None = None
    """The configuration of a hub data set, such as `main` for `openai/gsm8k`."""
    train_split: str = "train"
    """The split to train on, where `train` has several."""
    eval_split: str = "test"
    """The split to evaluate on, where `eval` has several."""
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
    chat_template: Location | None = None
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


class RewardConfig(Section):
    """One reward function or reward model."""

    function: str | None = None
    """A built-in name, `file.py:name` or `package.module:name`."""
    model: Location | None = None
    """In place of a function: a sequence-classification model, by hub name or folder."""
    weight: Annotated[float, Field(ge=-1e12, le=1e12)] = 1.0
    """Its factor in the total reward."""
    name: str | None = None
    """Its name in metrics. Unset: the function's or the model's."""
    args: dict[str, Any] = {}
    """Extra keywords for the function."""
    sources: Annotated[list[str], Field(min_length=1)] | None = None
    """The names of the sources, of training and of evaluation, whose rows it scores. Unset: all."""
    timeout: Seconds = 60.0
    """Seconds a call may take. A completion that times out scores None and is counted."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.function is None) == (self.model is None):
            raise ValueError("set either `function` or `model`")
        return self


class RolloutConfig(Section):
    """How a step's samples are drawn."""

    prompts_per_step: Count = 8
    """Prompts in one step's batch."""
    group_size: Annotated[int, Field(ge=2, le=2**16)] = 8
    """Samples for each prompt."""
    max_new_tokens: Count = 512
    """The longest completion. In an episode it bounds all the turns together, with the results between them."""
    temperature: Temperature = 1.0
    """Divides the logits, in generator and trainer alike. For 0, see `eval.temperature` and `generate --greedy`."""
    top_p: Probability = 1.0
    """Sample from the likeliest tokens that together have this probability."""
    top_k: CountOrZero = 0
    """Sample from this many of the likeliest tokens; 0 is all of them."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Leave out tokens whose probability is below this share of the likeliest one's. Evaluation does so too."""
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    """Above 1, makes the tokens of the prompt and of the completion so far less likely. In evaluation too."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Texts that end a completion, besides the model's stop tokens. They stay in the completion."""
    resample_rounds: CountOrZero = 0
    """How many times in a step the groups whose rewards are all equal are replaced with new prompts."""
    max_lag: SmallCountOrZero = 0
    """Step k trains on samples from the weights of step `k - 1 - max_lag`, so servers generate during the update."""
    agent: Location | None = None
    """Your own `async def play(episode)`, as `file.py:name` or `package.module:name`. See [Agents](agents.md)."""
    tools: list[Location] = []
    """Functions that the model may call, named in the same way, and MCP servers, as `mcp:COMMAND`."""
    environment: Location | None = None
    """A class with `reset` and either tools as methods, as in TRL, or a Gymnasium-style `step` on text."""
    max_turns: Count = 100
    """The most replies of the model in one episode."""
    tool_timeout: Seconds = 60.0
    """Seconds that one call of a tool or an environment may take."""
    max_result_chars: Count = 20_000
    """A longer tool result or observation is cut to this length, with a note."""
    max_concurrent_episodes: Count = 512
    """The most episodes that are played at once, and so the most environments that are open. It changes speed only."""

    @model_validator(mode="after")
    def _one_way_to_play(self) -> Self:
        if self.agent and (self.tools or self.environment):
            raise ValueError("an agent calls its own tools; remove rollout.agent, or rollout.tools and environment")
        return self


class AlgorithmConfig(Section):
    """The loss and the advantages."""

    loss: str = "dapo"
    """A [loss](algorithm.md#losses) by its name in TRL, or your own as `file.py:name` or `package.module:name`."""
    beta: NonNegative = 0.0
    """The weight of the KL penalty. At 0 no reference model is loaded."""
    sync_ref_model: bool = False
    """Move the KL reference towards the policy from time to time. It needs `beta`, and does not work with LoRA."""
    ref_model_mixup_alpha: Annotated[float, Field(ge=0, le=1)] = 0.6
    """The policy's share in the reference's new weights."""
    ref_model_sync_steps: Threshold = 512
    """Optimizer updates between those moves."""
    iterations: SmallCount = 1
    """Passes over each batch of samples (mu)."""
    updates_per_batch: Count = 1
    """Optimizer updates in each pass."""
    epsilon: NonNegative = 0.2
    """The ratio is clipped below at `1 - epsilon`."""
    epsilon_high: NonNegative | None = None
    """The ratio is clipped above at `1 + epsilon_high`; unset: `epsilon`. For `cispo`, the cap itself; unset: 5."""
    delta: Positive | None = None
    """A cap on the ratio that also holds for negative advantages."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """`sequence` gives each sample one ratio (GSPO)."""
    mismatch_correction: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask", "none"] = (
        "token_truncate"
    )
    """Where generator and trainer are not bit-exact, each token or sample is weighted by their ratio."""
    mismatch_cap: Positive = 3.0
    """A larger weight is truncated to this, or masked to 0."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages."""
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"
    """`normalize_then_sum` standardizes each reward in its group, then their sum in the batch, whatever the above."""
    mask_truncated_completions: bool = False
    """Leave samples that reached `max_new_tokens` out of the loss."""
    use_bias_correction_kl: bool = True
    """Multiply the KL estimate by the ratio."""
    sapo_temperature_pos: Temperature = 1.0
    """The `sapo` gate's temperature for positive advantages."""
    sapo_temperature_neg: Temperature = 1.05
    """The `sapo` gate's temperature for the others."""
    vespo_k_pos: NonNegative = 2.0
    """The power of the ratio in `vespo`'s weight, for advantages of 0 or more."""
    vespo_lambda_pos: NonNegative = 3.0
    """How fast that weight falls at large ratios."""
    vespo_k_neg: NonNegative = 3.0
    """`vespo_k_pos` for negative advantages."""
    vespo_lambda_neg: NonNegative = 2.0
    """`vespo_lambda_pos` for negative advantages."""
    entropy_coef: Annotated[float, Field(ge=-1e30, le=1e30)] = 0.0
    """The weight of a bonus for the mean entropy of an update's tokens."""
    top_entropy_quantile: Annotated[float, Field(ge=0, le=1)] = 1.0
    """Train on this share of an update's tokens, those of highest entropy. Below 1 it costs one more forward pass."""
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

    @property
    def has_custom_loss(self) -> bool:
        """Whether the loss is the user's own."""
        return self.loss not in LOSS_NAMES

    @property
    def updates_per_step(self) -> int:
        """The optimizer updates that one batch of samples gives."""
        return self.iterations * self.updates_per_batch


class OptimizerConfig(Section):
    """AdamW and its schedule."""

    lr: NonNegative = 1e-6
    """AdamW's peak learning rate."""
    schedule: ScheduleName = "constant"
    """The rate after warm-up, as in `transformers`; `linear` and `cosine` fall to 0 at the end of the run."""
    schedule_args: dict[str, Any] = {}
    """The keywords of the [schedule](algorithm.md#learning-rate-schedules), such as `min_lr_rate = 0.1`."""
    schedule_metric: str = "eval/reward"
    """The metric that `reduce_lr_on_plateau` and `greedy` follow."""
    warmup_steps: ThresholdOrZero = 0
    """Optimizer updates over which the rate rises from 0."""
    beta1: Decay = 0.9
    """Decay of the mean gradient."""
    beta2: Decay = 0.999
    """Decay of the mean squared gradient."""
    eps: Positive = 1e-8
    """Added to the denominator."""
    weight_decay: NonNegative = 0.0
    """Applies to matrices, not to biases and norms."""
    max_grad_norm: NonNegative = 1.0
    """The gradient is clipped to this norm; 0 turns clipping off."""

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
    """Samples for each held-out prompt."""
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 0.0
    """0 takes the likeliest token."""
    top_p: Probability | None = None
    """Unset: `rollout.top_p`."""
    top_k: CountOrZero | None = None
    """Unset: `rollout.top_k`."""
    max_new_tokens: Count | None = None
    """Unset: `rollout.max_new_tokens`."""
    max_prompts: Threshold | None = None
    """Evaluate on the first rows of each source only. Unset: all of them."""
    reward: str | None = None
    """The name of the one reward whose unweighted score decides pass@k and `best/`. Unset: the total."""
    pass_reward: Annotated[float, Field(ge=-1e30, le=1e30)] = 1.0
    """For pass@k, a sample passes if its reward is at least this."""
    keep_best: bool = True
    """Keep the model with the highest mean reward in `best/`."""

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

    dir: Location | None = None
    """The run folder. Unset: `runs/` and the config file's name."""
    steps: Steps | None = None
    """The length of the run in steps. Set at most one of `steps`, `epochs` and `updates`; none means one epoch."""
    epochs: Annotated[float, Field(ge=1e-6, le=1e9)] | None = None
    """The length in passes over the data. A step may span the end of an epoch."""
    updates: Steps | None = None
    """The length in optimizer updates. The last step may be cut short."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the data order, the samples and the initial LoRA weights."""
    eval_every: Threshold | None = None
    """Steps between evaluations. With `data.eval` there is always one before the first step and after the last."""
    checkpoint_every: Threshold = 10
    """Steps between checkpoints. There is also one at the end, and on Ctrl-C, SIGTERM or SIGHUP."""
    keep_checkpoints: ThresholdOrZero = 2
    """Older ones are deleted. With 0 none is written, and a run that is stopped starts over."""
    report_to: list[Literal["tensorboard", "wandb"]] = []
    """Where else the metrics go: `tensorboard`, `wandb`."""
    save_rollouts: bool = True
    """Write every sample to `rollouts/`, and those of evaluations to `evals/`."""
    threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    """CPU threads. They change the speed, never the result. Unset: PyTorch's choice."""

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
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    trainer: TrainerConfig = TrainerConfig()
    generator: GeneratorConfig = GeneratorConfig()
    cluster: ClusterConfig = ClusterConfig()
    slurm: SlurmConfig | None = None
    eval: EvalConfig = EvalConfig()
    run: RunConfig = RunConfig()

    def with_model(self, **settings: str) -> Self:
        """A copy with other values in `[model]`. A config is never changed once it has been checked."""
        return self.model_copy(update={"model": self.model.model_copy(update=settings)})

    def with_micro_batch_tokens(self, tokens: int) -> Self:
        """A copy in which `trainer.micro_batch_tokens`, if it is `auto`, is this number."""
        if self.trainer.micro_batch_tokens != "auto":
            return self
        return self.model_copy(update={"trainer": self.trainer.model_copy(update={"micro_batch_tokens": tokens})})

    @model_validator(mode="after")
    def _check_samples_per_step(self) -> Self:
        samples = self.rollout.prompts_per_step * self.rollout.group_size
        if samples > MAX_SAMPLES:
            raise ValueError(f"rollout.prompts_per_step times rollout.group_size is over {MAX_SAMPLES:,}; lower one")
        if self.algorithm.updates_per_batch > samples:
            raise ValueError(f"algorithm.updates_per_batch is more than the {samples} samples of a step; lower it")
        return self
