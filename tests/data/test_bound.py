"""The bound may be too high, but never too low."""

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from tokenizers import normalizers, pre_tokenizers

from tandem.config.data import DataConfig
from tandem.data.bound import TokenBound
from tandem.data.content import RowPrompt, texts_in
from tandem.data.encoder import Encoder

# Characters that grow under normalization, and text that templates and tokenizers treat specially.
PIECES = ["a", "7", " ", "\n", '"', "é", "İ", "\ufdfa", "\U0001d160", "</s>", "/think"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
MESSAGES = st.fixed_dictionaries({"role": st.sampled_from(["system", "user", "assistant"]), "content": TEXTS})


def each_message(body):
    return "{% for m in messages %}<turn>" + body + "{% endfor %}"


TOKENIZERS = {
    "bytes": {},
    "no template": {"template": None},
    "nfc": {"normalizer": normalizers.NFC()},
    "nfkc, lower case": {"normalizer": normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])},
    "replace": {"normalizer": normalizers.Replace("a", "a" * 9)},
    "sentencepiece": {"sentencepiece": "▁"},
    "sentencepiece without its space": {"sentencepiece": ""},
    "one-character token": {"sentencepiece": "▁"},
    "space before each digit": {},
    "repeats": {"template": each_message("{{ m.content }}{{ m.content }}")},
    "escapes": {"template": each_message("{{ m.content | tojson }}")},
    "reacts": {"template": each_message("{{ m.content }}{{ 'x' * 99 if '/think' in m.content }}")},
    "has a default": {"template": each_message("{{ m.content or 'x' * 99 }}")},
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_bound_holds(make_tokenizer, name):
    tokenizer = make_tokenizer(**TOKENIZERS[name])
    if name == "one-character token":
        tokenizer.add_special_tokens({"pad_token": "7"})
    if name == "space before each digit":
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=True)]
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    encoder = Encoder(tokenizer, DataConfig())
    bounds = TokenBound(encoder)

    def check_together(contents):
        for content, bound in zip(
            contents, bounds([RowPrompt(content, texts_in(content), {}) for content in contents]), strict=True
        ):
            assert len(encoder.encode(content)) <= bound, content

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(TEXTS | st.lists(MESSAGES, min_size=1, max_size=3) if encoder.chat.has_template else TEXTS)
    @example("a7" * 20)
    def check(content):
        assume("".join(texts_in(content)).strip())  # no row is empty
        check_together([content])
        check_together(["a", content, "/think"])

    check()
    for piece in PIECES:
        check_together([piece * 20 + "a"])
