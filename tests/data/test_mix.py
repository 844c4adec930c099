import json
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

import tandem
from tandem.config.data import DataConfig
from tandem.config.keys import parse_value
from tandem.data import Encoder, MixedPrompts, open_mix, stream_of
from tandem.data.chat_file import read_chat_template
from tandem.data.stream import Interleaved, PromptStream, in_order
from tandem.errors import InputError
from tandem.run.inputs import Supplied, open_inputs
from tandem.types import TrainerState
from tests.support import count_of_a, rollouts, steps, train, weights

STATE = TrainerState()
SOURCES = st.lists(st.tuples(st.integers(1, 7), st.sampled_from([0.1, 0.3, 1, 2, 3, 50])), min_size=2, max_size=5)


def stream(sources, seed=0):
    prompts = [in_order([(n, row) for row in range(size)], True, seed) for n, (size, _) in enumerate(sources)]
    return PromptStream(Interleaved(prompts, [weight for _, weight in sources]), 1)


@given(SOURCES, st.integers(0, 150))
def test_a_mix_keeps_its_proportions_visits_each_row_once_an_epoch_and_resumes_anywhere(sources, position):
    taken = stream(sources).take(200, STATE)
    total = sum(weight for _, weight in sources)
    counts = Counter(source for source, _ in taken[:position])
    for source, (size, weight) in enumerate(sources):
        assert abs(counts[source] - position * weight / total) <= (1 + len(sources) * weight / total) / 2 + 1e-9
        rows = [row for own, row in taken if own == source]
        assert all(sorted(rows[at : at + size]) == list(range(size)) for at in range(0, len(rows) - size + 1, size))
    resumed = stream(sources)
    resumed.position = position
    assert resumed.take(7, STATE) + resumed.take(43, STATE) == taken[position : position + 50]


def test_the_seed_decides_the_order_within_each_source():
    assert stream([(7, 1), (7, 1)], seed=1).take(14, STATE) != stream([(7, 1), (7, 1)], seed=2).take(14, STATE)


def test_the_order_of_a_mix_is_fixed_so_that_old_runs_resume(tmp_path, tokenizer):
    for name in "abc":
        (tmp_path / f"{name}.csv").write_text("prompt\n" + "".join(f"{name}{row}\n" for row in range(3)))
    config = DataConfig(train=[{"source": tmp_path / f"{name}.csv", "weight": 1 + (name == "b")} for name in "abc"])
    prompts = MixedPrompts(open_mix(config.train, config, "train"), Encoder(tokenizer, config), None)
    assert (
        " ".join(prompt.content for prompt in stream_of(prompts, True, 7).take(10, STATE))
        == "b1 a1 c2 b0 b2 a2 c1 b2 b1 a0"
    )


def test_a_prompt_of_a_thousand_sources_takes_few_comparisons(monkeypatch):
    many = stream([(1, 1 + n % 7) for n in range(1000)])
    many.position = 10**6
    comparisons = []
    less = Fraction.__lt__
    monkeypatch.setattr(Fraction, "__lt__", lambda a, b: comparisons.append(1) or less(a, b))
    for _ in range(100):
        many.take(10, STATE)
    assert 1000 < len(comparisons) < 50 * 1000


@pytest.fixture
def mixed(project):
    """The project with a second source, which has other columns, and with the paths as a config file has them."""
    (project.parent / "words.csv").write_text("word,size\nab,2\ncde,3\n")
    words = '{source = "words.csv", prompt_template = "spell {word}"}'
    sources = f'data.train = [{{source = "rows.jsonl", name = "sums", weight = 2}}, {words}]\n'
    project.write_text(
        project.read_text().replace('data.train = "rows.jsonl"\n', f'{sources}data.eval = [{words}, "rows.jsonl"]\n')
    )
    return project


def size(size, **kwargs):
    return [float(value) for value in size]


def test_a_mix_is_trained_on_scored_by_source_and_resumed(mixed):
    rewards = {"rewards": [count_of_a, tandem.Reward(size, 10, sources=["words"])]}
    whole = train(mixed, python=rewards)
    for step, line in enumerate(steps(whole), 1):
        assert (line["sources/sums/prompts"], line["sources/words/prompts"]) == (2, 1)
        for sample in rollouts(whole, step):
            expected = {"words.csv, line 2": 2, "words.csv, line 3": 3}.get(sample["source"])
            assert sample["rewards"]["size"] == expected
            assert sample["reward"] == sample["completion"].count("a") + 10 * (expected or 0)
            assert sample["source_name"] == ("words" if expected else "sums")

    last = whole.metrics[-1]
    assert last["eval/reward"] == pytest.approx((2 * last["eval/words/reward"] + 10 * last["eval/rows/reward"]) / 12)
    assert (last["eval/words/rewards/size/mean"], last["eval/rows/rewards/size/mean"]) == (2.5, None)

    train(mixed, "parts", python=rewards, run__steps=1)
    with pytest.raises(InputError, match="names, order or weights"):
        train(mixed, "parts", python=rewards, data__train__0__weight=3)
    assert weights(train(mixed, "parts", python=rewards)) == weights(whole)


def test_a_name_changes_neither_the_order_nor_an_evaluation(project, usual_weights):
    rows = str(project.parent / "rows.jsonl")
    sets = {"easy": [{"prompt": "a"}], "hard": [{"prompt": "b"}, {"prompt": "c"}]}
    named = train(project, python={"eval_dataset": sets}, data__train=[rows], eval__temperature=1.0)
    assert weights(named) == usual_weights()
    alone = train(project, "alone", python={"eval_dataset": sets["hard"]}, eval__temperature=1.0, run__steps=1)
    assert all(
        named.metrics[0][f"eval/hard/{name}"] == alone.metrics[0][f"eval/{name}"] for name in ("reward", "entropy")
    )
    assert not any(name.startswith("sources/") for name in steps(alone)[0])


def test_one_reward_decides_best_and_pass_at_k(project):
    def right(completions, trainer_state, **kwargs):
        return [float(trainer_state.step == 1)] * len(completions)

    def tidy(completions, trainer_state, **kwargs):
        return [5.0 * trainer_state.step] * len(completions)

    given = {"rewards": [tandem.Reward(right, 0.5, sources=["a"]), tidy]}
    given["eval_dataset"] = {"a": [{"prompt": "a"}], "b": [{"prompt": "b"}]}
    result = train(project, python=given, eval__reward="right", run__eval_every=1, run__steps=2)
    assert [line["eval/pass@1"] for line in result.metrics if "eval/reward" in line] == [0, 1, 0]
    assert "eval/b/pass@1" not in result.metrics[0]
    assert json.loads((result.run_dir / "best/eval.json").read_text())["step"] == 1


def test_a_dict_of_splits_or_of_columns_is_one_set():
    rows = [{"prompt": "a"}]
    for data in ({"train": rows * 2, "test": rows}, {"prompt": ["a"]}):
        assert [(part.name, len(part.rows)) for part in open_mix(data, DataConfig(), "eval").parts] == [("", 1)]
    for data, message in (({"question": ["a"]}, "no column 'prompt'"), ({"train": rows, "dev": rows}, "no split")):
        with pytest.raises(InputError, match=message):
            open_mix(data, DataConfig(), "eval")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"rewards.0.sources": "wrods"}, r"rewards\.0\.sources: .*Did you mean 'words'"),
        ({"rewards.0.sources": '["words", "sums"]'}, r"data\.eval\.1 .*no reward scores its rows\. Add 'rows'"),
        ({"rewards.0.function": "exact_match"}, r"(?s)needs a column 'answer'.*source 'words'"),
        ({"eval.reward": "count_of_b"}, r"eval\.reward: .*Did you mean 'count_of_a'"),
        ({"data.train.1.name": "sums"}, r"data\.train: 2 sources are named 'sums'"),
        ({"data.eval.0.name": "time"}, "cannot be named 'time'"),
        ({"data.train.0.wieght": "2"}, r"data\.train\.0\.wieght: unknown key\. Did you mean 'weight'"),
        ({"data.train": '[{name = "a"}]'}, r"data\.train\.0\.source: is required"),
        ({"data.train": "[]"}, r"data\.train: should have some content"),
        ({"data.train.0.source": "/no/such.jsonl"}, r"data\.train\.0: /no/such\.jsonl does not exist"),
        ({"data.chat_template": "/no/such.jinja"}, r"data\.chat_template: cannot read"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(mixed, flags, message):
    overrides = {"rewards.0.function": "length_penalty"} | {key: parse_value(key, text) for key, text in flags.items()}
    overrides["rewards.0.name"] = "count_of_a"
    with (
        pytest.raises(InputError, match=message),
        open_inputs(tandem.load_config(mixed, overrides), Supplied(), "train"),
    ):
        pass


TEMPLATE = "{% for message in messages %}<s>q:\n{{ message.content }}</s>{% endfor %}<s>a:"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_template_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "chat.jinja").write_text(TEMPLATE, encoding, newline="\r\n")
    (tmp_path / "chat.json").write_text(json.dumps({"chat_template": TEMPLATE}), encoding)
    assert {read_chat_template(DataConfig(chat_template=file)) for file in tmp_path.iterdir()} == {TEMPLATE}


def test_a_chat_template_from_a_file_renders_the_prompts_and_is_saved(project):
    file = project.parent / "chat.jinja"
    file.write_text(TEMPLATE)
    project.write_text(project.read_text() + 'data.chat_template = "chat.jinja"\n')
    result = train(project, run__steps=1)
    tokenizer = AutoTokenizer.from_pretrained(result.model_dir)
    assert tokenizer.chat_template == TEMPLATE
    first = rollouts(result, 1)[0]
    assert tokenizer.decode(first["prompt_ids"]) == f"<s>q:\n{first['prompt']}</s><s>a:"
    file.write_text(TEMPLATE + " ")
    with pytest.raises(InputError, match=r"data\.chat_template: its contents have changed"):
        train(project, run__steps=2)
