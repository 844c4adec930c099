"""A tiny model on real chat templates, and a generator that says what a test tells it to."""

import functools
import importlib.util
import re
from pathlib import Path

import tokenizers
import transformers

import tandem
from tandem.engine.driver import LocalGenerator
from tandem.types import Turn
from tests.support import tiny_model

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TAGS = re.compile(
    r"<[|\uff5c][^<>\s'\"]{2,30}[|\uff5c]?>|<\w+\|>|</?(?:tool_\w+|think|\w+_of_\w+|arg_\w+|assistant|s)>|\[/?[A-Z_]{3,}\]"
)
SURE = {"role": "user", "content": "Are you sure?"}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def template(name):
    return CHATML if name == "plain" else (TEMPLATES / f"{name}.jinja").read_text()


def tokenizer_for(source, eos="<|im_end|>"):
    """A token for each byte, one for "12", and one for each tag. As in Qwen's, only some of the tags are special."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, "12"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("1", "2")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    for tag in sorted(set(TAGS.findall(source))):
        backend.add_tokens([tokenizers.AddedToken(tag, special="|" in tag, normalized=False)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=eos, bos_token="<bos>", pad_token="<pad>", chat_template=source
    )


def save_model(folder, name):
    tokenizer = tokenizer_for(template(name))
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id, "bos_token_id": None}
    tiny_model(vocab_size=len(tokenizer), max_position_embeddings=16384, **ids).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


class Stage:
    """Trains one step in which the model's replies come from `script(context text, number of the turn)`."""

    def __init__(self, folder, model, monkeypatch):
        self.folder, self.monkeypatch, self.requests = folder, monkeypatch, []
        self.model, self.tokenizer = model

    def say(self, script):
        async def generate(generator, request):
            return [reply for _ in range(request.samples) for reply in answer(generator, request)]

        def answer(generator, request):
            self.requests.append(request)
            context = self.tokenizer.decode(request.context.ids)
            turn = context.count("<|im_start|>assistant")
            reply = script(context, turn) if callable(script) else script[turn - 1]
            ids = [*(self.encode(reply) if isinstance(reply, str) else reply), self.tokenizer.eos_token_id]
            kept = ids[: request.sampling.max_new_tokens]
            return [
                Turn(request.context, kept, [-1.0] * len(kept), "stop" if kept == ids else "length", generator.version)
            ]

        self.monkeypatch.setattr(LocalGenerator, "generate", generate)

    def encode(self, text: str):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def run(self, script, agent=None, rewards=None, rows=None, tools=(), environment=None, **settings):
        """Returns the step's samples. Its groups and its metrics are kept as attributes."""
        if script is not None:
            self.say(script)
        stage = self

        class Watch(tandem.Callback):
            def on_step(self, state, metrics, groups):
                stage.metrics, stage.groups = metrics, groups

        usual = {
            "rollout": {"prompts_per_step": 1, "group_size": 2, "max_new_tokens": 400},
            "run": {"dir": self.folder / "run", "steps": 1, "keep_checkpoints": 0},
            "model": {"name": self.model},
        }
        for name, value in {"environment": environment, **{f"tool{n}": tool for n, tool in enumerate(tools)}}.items():
            self.monkeypatch.setattr(Stage, name, value, raising=False)
        named = {
            "rollout.tools": [t if isinstance(t, str) else f"{__name__}:Stage.tool{n}" for n, t in enumerate(tools)]
        }
        named |= {"rollout.environment": f"{__name__}:Stage.environment"} if environment else {}
        config = tandem.load_config(usual, named | {key.replace("__", "."): value for key, value in settings.items()})
        self.result = tandem.train(
            config,
            agent=agent,
            rewards=[functools.partial(by_place)] if rewards is None else rewards,
            dataset=[{"prompt": "What is 3 times 4?", "answer": 12}] if rows is None else rows or None,
            callbacks=[Watch()],
            restart=True,
        )
        return [sample for group in self.groups for sample in group.samples]

    def text(self, sample, sampled):
        """Of the tokens that were sampled, or of those that were not."""
        pairs = zip(sample.ids, sample.rows[0].sampled, strict=True)
        return self.tokenizer.decode([token for token, is_sampled in pairs if is_sampled == sampled])


def results_of(sample):
    return [message["content"] for message in sample.messages if message["role"] == "tool"]


def by_place(completions, **_):
    return [float(index) for index in range(len(completions))]
