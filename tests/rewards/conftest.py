import textwrap
from contextlib import ExitStack

import pytest

from tandem.config.rewards import RewardConfig
from tandem.rewards.scorer import Reward, Scorer
from tandem.types import Prompt, TrainerState
from tests.support import answers


@pytest.fixture(scope="session")
def make_groups():
    """One group for each list of texts. Row n is on line n + 1 of data.jsonl; keywords are columns."""

    def make(*texts, chat=False, **columns):
        groups = []
        for row, completions in enumerate(texts):
            content = [{"role": "user", "content": f"q{row}"}] if chat else f"q{row}"
            cells = {name: values[row] for name, values in columns.items()}
            groups.append(answers(Prompt([1], content, cells, f"data.jsonl, line {row + 1}"), completions))
        return groups

    return make


@pytest.fixture(scope="session")
def score():
    """Score the groups with a new scorer; returns the total rewards and the metrics."""

    def run(groups, *rewards):
        with Scorer([one if isinstance(one, Reward | RewardConfig) else Reward(one) for one in rewards]) as scorer:
            scores = scorer.score(groups, TrainerState(global_step=7))
        return [sample.reward for group in groups for sample in group.samples], scores.means | scores.counts

    return run


@pytest.fixture
def open_scorer():
    with ExitStack() as stack:
        yield lambda *rewards: stack.enter_context(Scorer(rewards))


@pytest.fixture
def in_file(tmp_path):
    """The config of the function `reward` in a file with this source."""

    def write(source, **settings):
        (tmp_path / "mine.py").write_text(textwrap.dedent(source))
        return RewardConfig(function=f"{tmp_path}/mine.py:reward", **settings)

    return write
