"""Mistakes in the config and the data, which must be found before any weights load."""

from functools import partial

import pytest

from tandem.config.rewards import RewardConfig
from tandem.errors import InputError
from tandem.rewards import exact_match, math_answer
from tandem.rewards.scorer import Reward, Scorer


class Rows:
    def __init__(self, count, **columns):
        self.count, self.columns, self.reads = count, columns, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        return {name: cell(index) for name, cell in self.columns.items()}

    def where(self, index):
        return f"data.jsonl, line {index + 1}"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"function": "math_anser"}, "function: .*Did you mean 'math_answer'"),
        ({"function": "mine.py"}, "function: .*'file.py:name'"),
        ({"function": "no_such.module:f"}, "function: there is no module 'no_such.module'"),
        ({"function": "json:lods"}, "function: .*Did you mean 'loads'"),
        ({"function": "math:pi"}, "function: .*not a function"),
        ({"function": "regex"}, "args: regex needs `pattern`"),
        ({"function": "regex", "args": {"pattern": "("}}, "args: .*not a regular expression"),
        ({"function": "regex", "args": {"patern": "a"}}, "args.patern: .*Did you mean 'pattern'"),
        ({"function": "exact_match", "args": {"ignore_case": "no"}}, "args: `ignore_case` must be true or false"),
        ({"function": "length_penalty", "args": {"max_tokens": 0}}, "args: `max_tokens` must be"),
        ({"function": "math_answer", "args": {"timeout": 1}}, "args.timeout: .*rewards.1.timeout"),
        ({"model": "/no/such/folder"}, "model: there is no folder"),
        ({"model": "a/b", "args": {"x": 1}}, "args: a reward model takes no"),
    ],
)
def test_a_config_mistake_names_the_key_and_the_fix(settings, message):
    with pytest.raises(InputError, match=rf"^rewards\.1\.{message}"):
        Scorer([RewardConfig(function="exact_match"), RewardConfig(**settings)])


@pytest.mark.parametrize(
    ("source", "args", "message"),
    [
        ("def rewards(): ...", {}, "function: .*Did you mean 'rewards'"),
        ("def reward(:", {}, r"function: .*SyntaxError.*mine.py., line 1"),
        ("import no_such_library\ndef reward(): ...", {}, "function: .*line 1.*No module named 'no_such_library'"),
        ("import os\nos._exit(4)\ndef reward(): ...", {}, "function: .*crashed.*status 4"),
        ("def reward(completions, scale=1): ...", {"scal": 2}, "args.scal: .*Did you mean 'scale'"),
        ("def reward(**kwargs): ...", {"prompts": 2}, "args.prompts: the trainer passes"),
    ],
)
def test_a_mistake_in_a_file_names_the_key_and_the_fix(in_file, source, args, message):
    with pytest.raises(InputError, match=rf"(?s)^rewards\.0\.{message}"):
        Scorer([in_file(source, args=args)])


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "rewards.py").touch()
    with pytest.raises(InputError, match=r"there is no file .*Did you mean 'rewards.py'"):
        Scorer([RewardConfig(function=f"{tmp_path}/reward.py:f")])


@pytest.mark.parametrize("reward", [Reward(3), Reward(len, weight=float("nan"))])
def test_a_mistake_in_python_is_refused(reward):
    with pytest.raises(InputError, match=r"^rewards\.0"):
        Scorer([reward])


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (Reward(lambda completions, solutions, **kwargs: []), "'solutions'.*Did you mean 'solution'"),
        (Reward(lambda completion: []), "Did you mean 'completions'"),
        (Reward(math_answer), "'answer', but the data has only 'solution'.*column ="),
        (RewardConfig(function="exact_match", args={"column": "gold"}), "needs a column 'gold'"),
    ],
)
def test_a_missing_column_is_found_from_the_signature(open_scorer, reward, message):
    with pytest.raises(InputError, match=message):
        open_scorer(reward).check_data(Rows(1, solution=str))


def test_args_and_defaults_need_no_column(in_file, open_scorer):
    scorer = open_scorer(in_file("def reward(completions, log_metric, level, scale, bonus=0): ...", args={"scale": 1}))
    scorer.check_data(Rows(1, level=int))
    with pytest.raises(InputError, match="needs a column 'level'"):
        scorer.check_data(Rows(1, other=int))


def test_unreadable_gold_answers_are_reported_with_their_rows(open_scorer, caplog):
    scorer = open_scorer(Reward(partial(math_answer, column="gold")))
    scorer.check_data(Rows(5, gold=["#### 1,000", "see above", r"\dfrac{1}{2}", None, 3].__getitem__))
    assert "2 of the 5 rows" in caplog.text
    assert "line 2: 'see above'" in caplog.text and "line 4: ''" in caplog.text
    with pytest.raises(InputError, match=r"(?s)right column.*line 1: 'Paris'"):
        scorer.check_data(Rows(3, gold=lambda _: "Paris"))


def test_a_gold_that_may_be_one_number_or_two_is_reported(open_scorer, caplog):
    open_scorer(Reward(math_answer)).check_data(Rows(2, answer=["1,500", "1,5"].__getitem__))
    assert "line 2: '1,5'" in caplog.text and "Write 1.5" in caplog.text and "line 1" not in caplog.text


def test_a_field_of_a_column_is_checked(open_scorer):
    rows = Rows(2, reward_model=lambda index: {"ground_truth": str(index)})
    open_scorer(Reward(partial(exact_match, column="reward_model.ground_truth"))).check_data(rows)
    with pytest.raises(InputError, match="no 'truth' in the column 'reward_model'"):
        open_scorer(Reward(partial(exact_match, column="reward_model.truth"))).check_data(rows)


def test_a_million_rows_are_sampled_from_end_to_end(open_scorer, caplog):
    rows = Rows(10**6, answer=lambda index: "unknown" if index == 10**6 - 1 else f"#### {index}")
    open_scorer(RewardConfig(function="math_answer")).check_data(rows)
    assert rows.reads <= 10_000
    assert "line 1000000: 'unknown'" in caplog.text
