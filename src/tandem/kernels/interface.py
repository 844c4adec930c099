"""What a set of kernels provides, and the plain data that its operations take."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, TypeGuard, TypeVar

import torch
from torch import Tensor

from tandem.kernels.routes import Routes
from tandem.kernels.segments import Segments

Activation = Literal["silu", "gelu", "gelu_tanh"]
Elementwise = Literal["sigmoid", "tanh", "exp", "log", "softplus"]
T = TypeVar("T")

PAGE_SIZE = 64  # rows in a page of the KV cache
STATE_TILE = 16
KEY_SEGMENT = 512  # exact attention on a GPU sums this many keys apart from the rest, so a long sequence can be split


@dataclass(frozen=True, eq=False)
class KeySpans:
    """The keys that each query sees: a span of rows that it shares with its siblings, then a span of its own.

    This one form describes a packed tree, a prompt being cached and a decode step. With a table of `pages`, the spans
    count rows as if those pages lay end to end, and `cache_rows` says where each really is.
    """

    bounds: Tensor  # [queries, 4]: shared start, shared stop, own start, own stop; on the CPU unless `resident`
    resident: bool = False  # a decode step that is replayed with other bounds, so the host must not look at them
    window: int = 0
    before_window: "KeySpans | None" = None  # which still says each key's position in its sequence
    max_length: int = 0  # a promise in place of `longest`, for resident spans
    pages: Tensor | None = None  # int64 page numbers, beside `bounds`
    ahead: Tensor | None = None  # [queries]: the keys of each own span that follow the query; a window spares them
    _derived: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def longest(self) -> int:
        """The most keys that any query sees."""
        return self.max_length or int((self.bounds[:, 1::2] - self.bounds[:, ::2]).sum(1).max())

    @cached_property
    def key_rows(self) -> int:
        """How many rows the keys must have."""
        return int(self.bounds.max()) if self.pages is None else (int(self.pages.max()) + 1) * PAGE_SIZE

    def cache_rows(self, rows: Tensor) -> Tensor:
        """Where these rows of the spans lie in the keys and values."""
        return rows if self.pages is None else self.pages[rows // PAGE_SIZE] * PAGE_SIZE + rows % PAGE_SIZE

    def within(self, window: int) -> "KeySpans":
        """Only the last `window` keys of each query."""
        shared_start, shared_stop, own_start, own_stop = self.bounds.unbind(1)
        own_start = own_start.maximum(own_stop - window)
        shared_start = shared_start.maximum(shared_stop - (window - (own_stop - own_start)))
        bounds = torch.stack([shared_start, shared_stop, own_start, own_stop], dim=1)
        window = min(window, self.window or window)
        return KeySpans(
            bounds, self.resident, window, self.before_window or self, min(window, self.max_length), self.pages
        )

    def looking_ahead(self, ahead: Tensor) -> "KeySpans":
        """Let each query also see so many of the keys that follow its own, as the tokens of an image may."""
        bounds = torch.cat([self.bounds[:, :3], self.bounds[:, 3:] + ahead[:, None]], dim=1)
        whole = self.before_window and self.before_window.looking_ahead(ahead)
        return KeySpans(bounds, window=self.window, before_window=whole, pages=self.pages, ahead=ahead)

    def derived(self, build: Callable[..., T], *arguments: Any) -> T:
        """`build(self, *arguments)`, worked out once for all the layers."""
        if (build, arguments) not in self._derived:
            self._derived[build, arguments] = build(self, *arguments)
        return self._derived[build, arguments]


@dataclass(frozen=True)
class LogitTransform:
    """What an architecture does to its head's output: `softcap * tanh(scale * logits / softcap)`."""

    scale: float = 1.0
    softcap: float = 0.0  # 0: no cap
    never_drawn: int = -1  # the token that stands for images. It keeps its share of the softmax, as under top-k

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


@dataclass(frozen=True)
class Penalties:
    """Repetition penalties. Each divides the positive logits of its row's tokens, and multiplies the negative ones."""

    factor: Tensor  # float32 [rows]; 1 changes nothing
    tokens: Tensor  # int64 [rows, any number]; a token counts once however often it is there, so repeats can pad


@dataclass(frozen=True)
class Draws:
    """How to choose the next token of each row. Every tensor is [rows], on the CPU or beside the logits.

    They apply in the order of `transformers`: penalties, temperature, top-k, top-p, min-p.
    """

    uniform: Tensor  # float32 in [0, 1): the row's randomness
    temperature: Tensor  # float32; 0 takes the likeliest token, and reports log-probabilities at temperature 1
    top_p: Tensor  # float32
    top_k: Tensor  # int64; 0 keeps every token
    # A share of the highest probability, below which no token is kept.
    min_p: Tensor = field(default_factory=lambda: torch.zeros(1, dtype=torch.float32))
    filtered: bool = True  # False promises that top-p, top-k and min-p keep every token in every row
    penalties: Penalties | None = None


class Heads(NamedTuple):
    """Queries or keys as they were projected, with the RMS norm that each head is still to get, if any."""

    x: Tensor  # [heads, rows, size]
    weight: Tensor | None = None
    eps: float = 0.0


class Recurrence(NamedTuple):
    """The inputs of the gated delta rule or of Mamba-2. Both sizes are multiples of `STATE_TILE`.

    For each token, a head's state S fades by `exp(log_decay)`. It then gains the outer product of the key and
    `beta * value`, or under the delta rule `beta * (value - key @ S)`. The output is `query @ S`.
    """

    query: Tensor  # [tokens, key heads, key size]; neighbouring heads share a key head
    key: Tensor
    value: Tensor  # [tokens, heads, value size]
    log_decay: Tensor  # [tokens, heads]
    beta: Tensor


class CacheWrite(NamedTuple):
    """One layer's cache, and where the tokens of a pass go in it."""

    keys: Tensor  # [heads, cache rows, size]
    values: Tensor
    rows: Tensor  # int64 [tokens]


class Kernels(Protocol):
    """Every operation whose bits could depend on batch shape or thread count. A module or an object implements it."""

    EXACT: bool

    def embed(self, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        """The row `padding` gets no gradient."""

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, center: bool) -> Tensor:
        """RMS norm over the last axis, or layer norm with `center`."""

    def activate(self, x: Tensor, kind: Activation) -> Tensor: ...

    def elementwise(self, x: Tensor, kind: Elementwise) -> Tensor:
        """One of the functions whose bits in PyTorch depend on an element's place in its tensor."""

    def gated_linear(self, gate: Tensor, up: Tensor, kind: Activation, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`linear(activate(gate) * up)`"""

    def expert_linear(self, x: Tensor, weight: Tensor, routes: Routes) -> Tensor:
        """[tokens, k, outputs], from a stack of [experts, outputs, inputs] and an `x` of [tokens, k or 1, inputs]."""

    def weighted_sum(self, rows: Tensor, weights: Tensor) -> Tensor:
        """[tokens, size], from [tokens, k, size] and [tokens, k]. A token's rows are added from first to last."""

    def router_softmax(self, x: Tensor) -> Tensor:
        """Of each short row of a matrix, in float32."""

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """The rotary embedding of [heads, rows, size], by angles of [rows, size]. It pairs the two halves of a head."""

    def attention(
        self, query: Tensor, key: Tensor, value: Tensor, spans: KeySpans, scale: float, softcap: float,
        sinks: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Inputs are [heads, rows, size]; the result is [queries, heads, size].

        A head's sink is one more score in each of its softmaxes, with no value.
        """

    def causal_conv(self, inputs: Tensor, taps: Tensor, weight: Tensor) -> Tensor:
        """Each token's sum over j of `inputs[taps[token, j]] * weight[j]`. Inputs are [rows, channels]."""

    def linear_attention(self, inputs: Recurrence, segments: Segments, states: Tensor, delta: bool) -> Tensor:
        """Run each segment from its source slot of `states`, and leave its last state in its target slot.

        `states` is float32 [slots, heads, key size, value size], and each set of kernels orders a head's numbers in its
        own way. The result has the shape of the values.
        """

    def token_logprobs(self, logits: Tensor, tokens: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
        """The log-probability of one token for each row. May overwrite `logits`."""

    def token_scores(self, logits: Tensor, tokens: Tensor, transform: LogitTransform, temperature: float) -> Tensor:
        """[rows, 2]: what `token_logprobs` gives, and the row's entropy. Both have gradients."""

    def sample(self, logits: Tensor, transform: LogitTransform, draws: Draws) -> tuple[Tensor, Tensor, Tensor]:
        """A token for each row, its log-probability and the row's entropy. May overwrite `logits`.

        Those two are over the full vocabulary, after the temperature, whatever else `draws` does to the choice.
        """

    def new_cache(self, like: Tensor, *shape: int) -> Tensor:
        """Room for keys or values."""

    def new_gradient(self, weight: Tensor) -> Tensor:
        """Room for a weight's gradient."""

    def release_memory(self) -> None:
        """Hand back the memory that is kept for reuse."""

    def gradient_norm(self, gradients: Iterable[Tensor]) -> float: ...

    def adamw(self, parameter_groups: list[dict[str, Any]], **options: Any) -> torch.optim.Optimizer: ...


class FusingKernels(Kernels, Protocol):
    """Kernels for a device on which starting a small operation takes longer than running it."""

    def linears(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
        """`linear` for several layers that share an input, with the same bits."""

    def gated(self, gate: Tensor, up: Tensor, kind: Activation) -> Tensor:
        """`activate(gate) * up`"""

    def attention_inputs(
        self, query: Heads, key: Heads, value: Tensor, cos: Tensor, sin: Tensor, cache: CacheWrite | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Normalize and `rotate` queries and keys. With a cache, write to it, and return all its keys and values."""


def fuses(kernels: Kernels) -> TypeGuard[FusingKernels]:
    """Whether they have the fused operations."""
    return hasattr(kernels, "attention_inputs")


def runs_on_device(kernels: Kernels) -> bool:
    """Whether they take `resident` spans and never wait for the device, so that a CUDA graph can hold them."""
    return getattr(kernels, "ON_DEVICE", False)


def differentiable(*tensors: Tensor | None) -> bool:
    """Whether a gradient is wanted. If not, skipping `autograd.Function` saves much of a decode step's overhead."""
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def accumulates_in_place(weight: Tensor) -> bool:
    """Whether a kernel can add to its gradient, which spares a temporary as large as the weight, and a pass over it."""
    return weight.is_leaf and weight.grad is not None and weight.grad.is_contiguous()


def compute_type(x: Tensor) -> torch.dtype:
    """The type in which to multiply matrices. A policy says it through autocast."""
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype
