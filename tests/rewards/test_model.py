"""Reward models and built-ins beside the real TRL."""

from functools import partial

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tandem.config.rewards import RewardConfig
from tandem.errors import InputError
from tandem.rewards import exact_match, length_penalty, math_answer, regex, think_answer_format
from tandem.rewards.model import RewardModel
from tandem.rewards.scorer import Reward
from tandem.types import TrainerState

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXTS = (["18", "<think>9 + 9</think><answer>18</answer>"], ["it is 8 " * 9, "7"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A tiny random reward model and policy. The tokenizer adds BOS, has no pad token and ends turns with EOS."""
    tokens = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", vocabulary["<s>"])])
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), num_labels=1, attention_dropout=0.5, **SIZES)
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    for name, kind in ("judge", transformers.LlamaForSequenceClassification), ("policy", transformers.LlamaForCausalLM):
        kind(config).save_pretrained(root / name)
        tokenizer.save_pretrained(root / name)
    return str(root / "judge"), str(root / "policy")


@pytest.mark.parametrize("chat", [False, True])
def test_scores_and_names_are_those_of_trl(folders, tmp_path, make_groups, open_scorer, chat):
    import datasets
    import trl

    judge, policy = folders
    functions = [math_answer, exact_match, partial(regex, pattern="7$"), think_answer_format, length_penalty]
    groups = make_groups(*TEXTS, chat=chat, answer=["18", "7"])
    scorer = open_scorer(RewardConfig(model=judge), *map(Reward, functions))
    scorer.score(groups, TrainerState())

    rows = [{"prompt": group.prompt.content, **group.prompt.columns} for group in groups for _ in group.samples]
    samples = [sample for group in groups for sample in group.samples]
    args = trl.GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    trainer = trl.GRPOTrainer(policy, [judge, *functions], args, train_dataset=datasets.Dataset.from_list(rows))
    completions = [[{"role": "assistant", "content": one.text}] if chat else one.text for one in samples]
    expected = trainer._calculate_rewards(rows, [row["prompt"] for row in rows], completions, [s.ids for s in samples])

    assert scorer.names == trainer.reward_func_names
    assert (expected.std(0) > 1e-3).all()
    torch.testing.assert_close(torch.tensor([list(s.rewards.values()) for s in samples]), expected, atol=1e-6, rtol=0)


def test_a_loaded_module_scores_the_same_bits_in_any_batch_on_one_thread(folders, make_groups, score):
    module = transformers.AutoModelForSequenceClassification.from_pretrained(folders[0]).train()
    used, before = set(), torch.get_num_threads()
    module.register_forward_hook(lambda *_: used.add(torch.get_num_threads()))
    together, _ = score(make_groups(TEXTS[0] + TEXTS[1]), RewardConfig(model=folders[0]))
    torch.set_num_threads(3)
    try:
        alone = [score(make_groups([text]), module)[0][0] for text in TEXTS[0] + TEXTS[1]]
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert alone == together
    assert used == {1}


def test_a_module_without_a_source_needs_its_tokenizer(folders, make_groups, score):
    module = transformers.AutoModelForSequenceClassification.from_pretrained(folders[0])
    expected, _ = score(make_groups(["a"]), module)
    module.config.name_or_path = ""
    with pytest.raises(InputError, match="pass its tokenizer"):
        score(make_groups(["a"]), module)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders[0])
    assert score(make_groups(["a"]), Reward(module, tokenizer=tokenizer))[0] == expected


def test_a_model_without_a_trained_head_is_refused(folders, make_groups, score):
    with pytest.raises(InputError, match=r"rewards\.0\.model: .*no weights for score.weight"):
        score(make_groups(["a"]), RewardConfig(model=folders[1]))


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_the_batches_of_a_gpu_give_each_text_its_own_score(folders, monkeypatch, kind):
    monkeypatch.setattr("tandem.rewards.model.SHORTEST_ROW", 4)
    monkeypatch.setattr("tandem.rewards.model.BATCH_TOKENS", 24)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders[0])
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), num_labels=1, max_position_embeddings=22, initializer_range=0.2, **SIZES
    )
    torch.manual_seed(0)
    reward = RewardModel(
        "rewards.0", transformers.AutoModelForSequenceClassification.from_config(config), tokenizer, {}
    )
    reward._prepare()
    texts = ["the quick brown fox jumps"[:length] for length in (5, 22, 1, 7, 4, 21, 6, 12, 3)]

    def in_batches(texts):
        with torch.inference_mode():
            return reward._score_in_batches(list(map(reward._encode, texts)), torch.device("cpu"))

    assert in_batches(texts) == pytest.approx(reward._score([""] * len(texts), texts), abs=1e-4)
    assert len(set(in_batches(texts))) == len(texts)
    assert in_batches(texts)[0] == in_batches(texts[:1])[0]
