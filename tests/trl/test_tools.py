"""Tools and environments as TRL's scripts write them."""

import contextlib
import functools
import signal
import sqlite3
import threading

import datasets
import pytest

from tandem import GRPOConfig, GRPOTrainer
from tests.agents.scripts import Stage, call, save_model

CHATS = [{"prompt": [{"role": "user", "content": "How many?"}]}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    return folder, save_model(folder, "qwen2_5")


@pytest.fixture
def play(model, tmp_path, monkeypatch):
    """Trains one step in which the model says these turns. Returns the prompts and completions that a reward saw."""

    def run(turns, rows=CHATS, tool_threads=False, **arguments):
        seen = []

        def reward(prompts, completions, **kwargs):
            seen.extend(zip(prompts, completions, strict=True))
            return list(range(len(prompts)))

        Stage(tmp_path, model, monkeypatch).say(turns)
        sizes = {"per_device_train_batch_size": 4, "num_generations": 2, "max_steps": 1, "max_completion_length": 300}
        args = GRPOConfig(
            tmp_path / "out", save_strategy="no", shuffle_dataset=False, tool_threads=tool_threads, **sizes
        )
        GRPOTrainer(str(model[0]), reward, args, datasets.Dataset.from_list(rows), **arguments).train()
        return seen

    return run


@contextlib.contextmanager
def alarm():
    before = signal.signal(signal.SIGALRM, signal.SIG_IGN)
    yield
    signal.signal(signal.SIGALRM, before)


def test_a_tool_may_set_an_alarm_and_use_the_scripts_database(play):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:

        def ask(query: str) -> int:
            """Runs a query."""
            with alarm():
                return database.execute(query).fetchone()[0]

        seen = play([call("ask", '{"query": "select 6 * 7"}'), "Done."], tools=[ask])
    assert [completion[1]["content"] for _, completion in seen] == ["42"] * 4


def test_with_tool_threads_they_run_side_by_side(play):
    everyone = threading.Barrier(4, timeout=60)

    def meet() -> int:
        """Waits for the other episodes."""
        return everyone.wait()

    seen = play([call("meet", "{}"), "Done."], tools=[meet], tool_threads=True)
    assert sorted(completion[1]["content"] for _, completion in seen) == [*"0123"]


def test_ctrl_c_in_a_tool_on_the_main_thread_ends_the_run_and_closes_the_environments(play):
    still_open = set()

    class Slow:
        def reset(self, **kwargs):
            still_open.add(self)

        def wait(self) -> None:
            """Takes long."""
            with alarm():
                signal.raise_signal(signal.SIGINT)

        def close(self):
            still_open.discard(self)

    with pytest.raises(KeyboardInterrupt):
        play([call("wait", "{}"), "Done."], environment_factory=Slow)
    assert not still_open


@pytest.mark.parametrize("prompt", [{}, {"prompt": [{"role": "user", "content": ""}]}])
def test_rows_need_no_prompt_where_the_environment_sets_the_task(play, prompt):
    class Quiz:
        def __init__(self, subject):
            self.subject = subject

        def reset(self, **kwargs):
            return f"On {self.subject}?"

    factories = {subject: functools.partial(Quiz, subject) for subject in ("art", "law")}
    seen = play(["No idea."], [{"environment": name} | prompt for name in factories], environment_factory=factories)
    assert [prompt[-1]["content"] for prompt, _ in seen] == ["On art?", "On art?", "On law?", "On law?"]
