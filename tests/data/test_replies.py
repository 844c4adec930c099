"""Sampled ids as text and as an assistant message, beside the real TRL."""

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tandem.data.replies import read_reply

START = "<|im_start|>user\nWell?<|im_end|>\n<|im_start|>assistant\n"


def make_tokenizer(*special):
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *special])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")


def read(tokenizer, prompt, reply):
    ids = [*tokenizer.encode(reply), len(tokenizer) + 5]  # a model's vocabulary may be padded
    return read_reply(tokenizer, tokenizer.encode(prompt), ids)


def test_think_and_answer_tags_are_the_only_special_tokens_in_the_text():
    tokenizer = make_tokenizer("<think>", "</think>", "<answer>", "</answer>")
    sample = read(tokenizer, START, "<think>é<|im_start|></think><answer>18</answer><|im_end|>")
    assert sample.text == "<think>é</think><answer>18</answer>"
    assert sample.message == {"role": "assistant", "content": sample.text}


@pytest.mark.parametrize("special", [(), ("<think>", "</think>")])
@pytest.mark.parametrize(("ending", "expected"), [("", False), ("<think>\n", True), ("<think>\n\n</think>\n\n", False)])
def test_a_prompt_may_open_the_thinking(special, ending, expected):
    assert read(make_tokenizer(*special), START + ending, "18").starts_in_thinking == expected


@pytest.mark.parametrize(
    ("opening", "reply"),
    [
        ("", "<think>12?</think>\n18<|im_end|>"),
        ("<think>\n", "12?</think>18<|im_end|>"),
        ("", "<think>It might be 12"),
        ("", '<tool_call>{"name": "add", "arguments": {"a": 3}}</tool_call><|im_end|>'),
        ("", '<tool_call>{"name": "now"}</tool_call><|im_end|>'),
        ("", '<tool_call>{"name": "add", "argum</tool_call><|im_end|>'),
        ("", "<tool_call>{}</tool_call><|im_end|>"),
        ("", "<|im_end|>"),
    ],
)
def test_a_response_template_parses_as_in_trl(opening, reply):
    from trl.chat_template_utils import parse_response, qwen3_template

    tokenizer = make_tokenizer()
    tokenizer.response_template = qwen3_template
    prompt_ids = tokenizer.encode(START + opening)
    ids = tokenizer.encode(reply)
    assert read_reply(tokenizer, prompt_ids, ids).message == parse_response(tokenizer, ids, prefix=prompt_ids)


def test_a_call_that_is_no_object_stays_text():
    from trl.chat_template_utils import qwen3_template

    tokenizer = make_tokenizer()
    tokenizer.response_template = qwen3_template
    assert read(tokenizer, START, "<tool_call>[1]</tool_call>").message["content"] == "<tool_call>[1]</tool_call>"
