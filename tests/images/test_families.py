"""Each family against unmodified transformers, which gets its inputs from the processor alone."""

import pytest
import torch
import transformers

import tandem
from tandem.data import Encoder
from tandem.data.content import read_content
from tandem.engine import scheduler
from tandem.errors import Unsupported
from tandem.model import image_inputs
from tandem.model.build import start_policy
from tandem.model.image_trial import check_with_image
from tandem.model.loaded import loaded
from tandem.model.loading import load_tokenizer
from tandem.model.tower import Tower
from tandem.system.threads import threads
from tandem.turns import tree_of
from tandem.types import Request, Sampling, flatten
from tests.images import families
from tests.images.families import FAMILIES, PLACEHOLDER, picture
from tests.support import engine_of, generate, largest_gap, relative_error, slow

QUICK = (families.smolvlm, families.qwen3_vl, families.gemma3)


def chat(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


# Two of one size under one question, a prompt without any, and one with two of other sizes.
CHATS = [
    chat(picture(0), "what is this?"),
    chat(picture(1), "what is this?"),
    chat("what is nothing?"),
    chat("is", picture(2, (32, 64)), "like\n", picture(3, (40, 40)), "or not?"),
]


def opened(folder, **settings):
    config = tandem.load_config({"model": {"name": str(folder), **settings}})
    policy = start_policy(config, images=True)
    processor = loaded(policy.model).processor
    assert policy.backend.kernels.EXACT and not policy.obstacle_to_images
    encoder = Encoder(load_tokenizer(config.model), config.data, processor=processor)
    return policy, [encoder.tokens(read_content(each)) for each in CHATS]


def requests_for(prompts):
    return [Request(tokens, 3, 7, Sampling(6, temperature=1.5)) for tokens in prompts]


def plain_logprobs(model, processor, messages, row):
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = dict(processor.apply_chat_template(messages, **options))
    assert inputs["input_ids"][0].tolist() == row.prompt.ids
    ids = torch.tensor([row.ids])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], ids], dim=1)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    inputs |= {name: torch.cat([inputs[name], 0 * ids], dim=1) for name in inputs if name.endswith("token_type_ids")}
    logits = model(**inputs, use_cache=False).logits[0, len(row.prompt) - 1 : -1]
    return (logits / 1.5).log_softmax(-1).gather(1, ids.T)[:, 0]


@pytest.mark.parametrize("train_vision", [True, slow(False)])
@pytest.mark.parametrize("family", [each if each in QUICK else slow(each) for each in FAMILIES])
def test_ids_logprobs_and_gradients_are_those_of_transformers(tmp_path, monkeypatch, family, train_vision):
    policy, prompts = opened(family(tmp_path), train_vision=train_vision)
    turns = generate(engine_of(policy, stop_ids=()), requests_for(prompts))
    assert largest_gap(policy, turns, 1.5, 10_000) == largest_gap(policy, turns, 1.5, 1) == 0.0
    assert all(PLACEHOLDER not in turn.ids for group in turns for turn in group)

    monkeypatch.setattr(scheduler, "PREFILL_TOKENS", 9)  # passes would end inside the images
    policy.vision.tower.take_new_weights()
    with threads(3):
        again = generate(engine_of(policy, stop_ids=(), cache_gb=1e-4), requests_for(prompts))
    assert [[turn.logprobs for turn in group] for group in again] == [[t.logprobs for t in group] for group in turns]

    trees = list(map(tree_of, turns))
    trained = {name: weight for name, weight in policy.model.named_parameters() if weight.requires_grad}
    for weight in trained.values():
        weight.grad = torch.zeros_like(weight)
    found = policy.logprobs(trees, 1.5)
    factors = torch.linspace(-1, 2, len(found))
    found.backward(factors)
    policy.vision.tower.backward()

    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    processor = loaded(policy.model).processor.inner
    rows = zip((messages for messages in CHATS for _ in range(3)), flatten(trees), strict=True)
    expected = torch.cat([plain_logprobs(model, processor, messages, row) for messages, row in rows])
    expected.backward(factors)
    assert (found - expected).abs().max() < 2e-5
    in_tower = [name for name in trained if not any(part in name for part in ("language", "text_model", "lm_head"))]
    assert bool(in_tower) == train_vision
    for names in filter(None, (in_tower, trained.keys() - in_tower)):
        ours = torch.cat([trained[name].grad.flatten() for name in sorted(names)])
        weights = [model.get_parameter(name) for name in sorted(names)]
        theirs = torch.cat([(0 * weight if weight.grad is None else weight.grad).flatten() for weight in weights])
        assert relative_error(ours, theirs.detach()) < 1e-4


@pytest.mark.parametrize("has_instructions", [False, True])
def test_in_bfloat16_images_have_no_gap_and_the_tower_rounds_only_where_that_is_fast(
    tmp_path, monkeypatch, has_instructions
):
    monkeypatch.setattr("tandem.model.tower.has_bfloat16", lambda: has_instructions)
    policy, prompts = opened(families.smolvlm(tmp_path), dtype="bfloat16")
    turns = generate(engine_of(policy, stop_ids=()), requests_for(prompts))
    policy.vision.tower.take_new_weights()
    with threads(3):
        assert largest_gap(policy, turns, 1.5, 1) == 0.0

    file = prompts[0].images[0].file
    towers = policy.vision.tower, Tower(policy.sharded, torch.float32)
    error = relative_error(*(tower.features([file])[file].values for tower in towers))
    assert 0 < error < 0.03 if has_instructions else error == 0


def test_an_image_is_encoded_once_for_its_group_in_generation_and_training(tmp_path, monkeypatch):
    policy, prompts = opened(families.smolvlm(tmp_path))
    encoded, encode = [], Tower._values
    monkeypatch.setattr(Tower, "_values", lambda *arguments: encoded.append(1) or encode(*arguments))
    turns = generate(engine_of(policy), requests_for(prompts))
    policy.logprobs(list(map(tree_of, turns)), 1.0).sum().backward()
    assert len(encoded) == 4


@pytest.mark.parametrize(
    ("family", "name", "fault"),
    [(families.gemma3, "_bidirectional_layers", lambda _: []), (families.qwen3_vl, "_shift_after", lambda _: 0)],
)
def test_the_start_up_check_sees_a_fault_that_both_sides_share(tmp_path, monkeypatch, family, name, fault):
    policy, _ = opened(family(tmp_path))
    monkeypatch.setattr(image_inputs, name, fault)
    with pytest.raises(Unsupported, match="its logits after an image"):
        check_with_image(policy.model, policy.backend)
