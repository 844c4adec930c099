"""Helpers that several test files share."""

import inspect
import json
import random
import sys

import pytest
import tokenizers
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import tandem
from tandem.config.generator import GeneratorConfig
from tandem.config.model import ModelConfig
from tandem.engine.completion import Stops
from tandem.engine.engine import engine_for
from tandem.model.loading import prepare
from tandem.model.policy import Policy
from tandem.model.selfcheck import choose_backend
from tandem.system.event_loop import gather
from tandem.turns import tree_of
from tandem.types import Episode, Group, Prompt, Tokens, TrainRow, Turn, flatten


def load_kernels(start=0.0):
    """Compiles the CPU kernels, or loads them from Numba's cache, beginning that fraction of the way through them."""
    from tandem.kernels.cpu.launch import Kernel

    modules = [module for name, module in sys.modules.items() if name.startswith("tandem.kernels.cpu.")]
    kernels = [value for module in modules for value in vars(module).values() if isinstance(value, Kernel)]
    first = int(start * len(kernels))
    for kernel in kernels[first:] + kernels[:first]:
        assert kernel.entry


def slow(*values):
    """A case of a parametrized test that only `make test-slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)


def relative_error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


CHARACTERS = list("abcdefghijklmnopqrstuvwxyz0123456789 +-=?.,:\n<>/")
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
SMALL = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
}


def tiny_tokenizer():
    """A token for each character."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", "<unk>", *CHARACTERS])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=CHAT_TEMPLATE,
    )


def tiny_model(model_type="llama", seed=0, **options):
    """Random weights that are large enough for positions and attention to matter, with no norm or bias trivial."""
    settings = {"vocab_size": 4 + len(CHARACTERS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **(SMALL | settings | options))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()


def save_tiny_model(folder, model_type="llama", **options):
    tiny_model(model_type, **options).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def policy_of(model, **settings):
    model = prepare(model)
    return Policy(model, choose_backend(model, ModelConfig(name="tiny", **settings)))


def engine_of(policy, stop_ids=(2,), **settings):
    return engine_for(policy, Stops(frozenset(stop_ids), tiny_tokenizer()), GeneratorConfig(**settings))


def generate(source, requests):
    """The samples of each request, from a generator, or from an engine, which is cleared afterwards."""
    if hasattr(source, "run"):
        return source.run(gather(map(source.generate, requests)))
    tickets, finished = [source.add(request) for request in requests], {}
    while len(finished) < len(tickets):
        finished.update(source.step())
    source.clear()
    return [finished[ticket] for ticket in tickets]


def answers(prompt, texts, **fields):
    """A group of single answers, with a token for each byte."""
    turns = [Turn(prompt.tokens, list(text.encode()), [0.0] * len(text.encode()), "stop") for text in texts]
    pairs = zip(turns, texts, strict=True)
    return Group(prompt, [Episode(prompt, [turn], text=text, rows=tree_of([turn]), **fields) for turn, text in pairs])


def updates(learner, trees, before_change=lambda: None, version=0):
    """Train on one batch as the loop does, with each row as an episode. Returns the metrics of each update."""
    prompt, lines = Prompt([], ""), []
    groups = [Group(prompt, [Episode(prompt, [], rows=[row]) for row in tree]) for tree in trees]
    for update in learner.updates(groups, version):
        metrics = learner.backward(update)
        before_change()
        lines.append(metrics | learner.optimizer_step())
    return lines


def set_advantage(row, advantage):
    row.advantages = [advantage] * row.length


def random_ids(rng, count):
    return [rng.randrange(4 + len(CHARACTERS)) for _ in range(count)]  # pad and end tokens too


def random_trees(seed, shapes):
    """`shapes` has (prompt length, completion lengths) for each tree."""
    rng = random.Random(seed)

    def row(prompt, size):
        ids = random_ids(rng, size)
        return TrainRow(prompt, ids, logprobs={"sampler": [0.0] * size}, advantages=[rng.gauss(0, 1)] * size)

    def tree(prompt, sizes):
        return [row(prompt, size) for size in sizes]

    return [tree(Tokens(random_ids(rng, length)), sizes) for length, sizes in shapes]


def largest_gap(scorer, requests_turns, temperature, *budget):
    """Between the log-probabilities that came with the turns of some requests, and a policy's or a learner's."""
    score = getattr(scorer, "row_logprobs", scorer.logprobs)
    found = score(list(map(tree_of, requests_turns)), temperature, *budget)
    assert len(found) == sum(map(len, requests_turns))
    return max(abs(a - b) for row in found for a, b in zip(row.logprobs["sampler"], found[row], strict=True))


def padded_logprobs(model, trees, temperature):
    """The plain way, on unmodified transformers: one right-padded batch with all its logits. A tensor per sample."""
    pairs = [(row.prompt.ids, row.ids) for row in flatten(trees)]
    rows = [torch.tensor(prompt + ids) for prompt, ids in pairs]
    batch, mask = (pad_sequence(values, batch_first=True) for values in (rows, [torch.ones_like(row) for row in rows]))
    logits = model(input_ids=batch, attention_mask=mask, use_cache=False).logits
    chosen = (logits[:, :-1] / temperature).log_softmax(-1).gather(2, batch[:, 1:, None])[..., 0]
    return [row[len(prompt) - 1 :][: len(ids)] for row, (prompt, ids) in zip(chosen, pairs, strict=True)]


def gradient_of(model):
    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in trained])


def count_of_a(completions, **kwargs):
    return [float(text.count("a")) for text in completions]


def write_project(folder, model_type="llama", **options):
    """A model, data, a reward and a config that names them, as a user would have them. Returns the config's path."""
    save_tiny_model(folder / "tiny", model_type, **options)
    rows = [{"prompt": f"{n} + {n * n} = ?", "answer": n + n * n} for n in range(10)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rewards.py").write_text(inspect.getsource(count_of_a))
    (folder / "config.toml").write_text(
        'model.name = "tiny"\n'
        'data.train = "rows.jsonl"\n'
        'rewards = [{function = "rewards.py:count_of_a"}]\n'
        "rollout = {prompts_per_step = 3, group_size = 4, max_new_tokens = 16}\n"
        "optimizer.lr = 1e-2\n"
        'run = {dir = "run", steps = 3}\n'
    )
    return folder / "config.toml"


def train(project, name="run", restart=False, python=None, **overrides):
    settings = {key.replace("__", "."): value for key, value in overrides.items()}
    return tandem.train(
        tandem.load_config(project, {"run.dir": project.parent / name} | settings), restart=restart, **(python or {})
    )


def steps(result):
    return [line for line in result.metrics if "loss" in line]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def rollouts(result, step):
    return read_lines(result.run_dir / f"rollouts/step-{step:06d}.jsonl")


def weights(result):
    return (result.model_dir / "model.safetensors").read_bytes()


def as_trees(lines):
    return [[TrainRow(Tokens(line["prompt_ids"]), line["completion_ids"])] for line in lines]
