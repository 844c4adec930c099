import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import psutil
import pytest

from tandem.config.rewards import RewardConfig
from tandem.errors import InputError
from tandem.rewards import runners
from tandem.rewards.calls import RewardCall
from tandem.rewards.workers import pool, worker
from tandem.types import TrainerState
from tests.launch.processes import are_gone, is_gone, wait_until

pytestmark = pytest.mark.slow

LENGTHS = "def reward(completions): return [len(text) for text in completions]"


def test_a_file_may_import_siblings_print_and_be_async(tmp_path, in_file, make_groups, score, capfd):
    (tmp_path / "helper.py").write_text("BONUS = 10")
    source = """
        import sys
        from helper import BONUS
        print("loading")
        async def reward(completions, level, scale, log_metric):
            print("x" * 100_000, sys.stdin.read())
            log_metric("calls", 1)
            return [scale * one + BONUS for one in level]
        if __name__ == "__main__":
            sys.exit(1)
    """
    groups = make_groups(["a"], ["b"], level=[1, 2], scale=[0, 0], unused=[lambda: 0] * 2)
    assert score(groups, in_file(source, args={"scale": 3})) == ([13, 16], {"calls": 1, "rewards/reward/timeouts": 0})
    output = capfd.readouterr()
    assert "loading" in output.err and not output.out


def test_a_module_is_found_on_the_trainers_path(tmp_path, monkeypatch, make_groups, score):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack" / "mod.py").write_text(LENGTHS)
    monkeypatch.syspath_prepend(tmp_path)
    assert score(make_groups(["a", "bb"]), RewardConfig(function="pack.mod:reward"))[0] == [1, 2]


def test_a_file_may_have_the_name_of_a_standard_module(tmp_path, make_groups, score):
    (tmp_path / "math.py").write_text(f"import math\nmath.pi\n{LENGTHS}")
    assert score(make_groups(["a", "bb"]), RewardConfig(function=f"{tmp_path}/math.py:reward"))[0] == [1, 2]


def test_only_the_completions_that_hang_lose_their_score(in_file, make_groups, open_scorer):
    source = """
        def reward(completions, log_extra):
            if "spin" in completions:
                9**9**9**9
            log_extra("seen", completions)
            return [len(text) / max(map(len, completions)) for text in completions]
    """
    scorer = open_scorer(in_file(source, timeout=1))
    groups = make_groups(["a", "spin"], ["bb", "cccc"])
    assert scorer.score(groups, TrainerState()).counts == {"rewards/reward/timeouts": 1}
    results = [(sample.reward, sample.extras["seen"]) for group in groups for sample in group.samples]
    assert results == [(0.25, "a"), (0, None), (0.5, "bb"), (1.0, "cccc")]
    assert groups[0].samples[1].extras["timed_out"] == "reward"
    assert scorer.score(make_groups(["a"]), TrainerState()).counts == {"rewards/reward/timeouts": 0}


def test_a_slow_ranking_still_sees_its_whole_batch(in_file, make_groups, score, caplog):
    source = """
        import time
        def reward(completions):
            time.sleep(0.3 * len(completions))
            return [sorted(completions).index(text) for text in completions]
    """
    rewards, metrics = score(make_groups(["c", "a", "d", "b"]), in_file(source, timeout=1))
    assert rewards == [2, 0, 3, 1]
    assert metrics == {"rewards/reward/timeouts": 0, "rewards/reward/batch_timeouts": 1}
    assert "Raise its `timeout`" in caplog.text


def test_what_completions_score_alone_is_never_used(in_file, make_groups, score):
    source = """
        import time
        def reward(completions):
            time.sleep(0 if len(completions) == 1 else 600)
            return [len(text) for text in completions]
    """
    rewards, metrics = score(make_groups(["a", "bb"]), in_file(source, timeout=0.5))
    assert rewards == [None, None]
    assert metrics["rewards/reward/skipped"] == 2


@pytest.mark.parametrize(
    ("is_builtin", "depth", "mishap"),
    [(True, 1, "kill"), (True, 1, "suspend"), (False, 1, "suspend"), (False, 0, "kill")],
)
def test_a_worker_lost_between_calls_changes_no_score(
    in_file, make_groups, open_scorer, monkeypatch, caplog, is_builtin, depth, mishap
):
    """The depth picks the supervisor or the worker. One batch fits the pipe, and one does not."""
    monkeypatch.setattr(worker, "TRANSFER_SECONDS", 1.5)
    others = psutil.Process().children(recursive=True)
    regex = RewardConfig(function="regex", args={"pattern": "a"})
    scorer = open_scorer(regex if is_builtin else in_file("def reward(completions): return [1]"))
    scorer.score(make_groups(["a"]), TrainerState())
    processes = [one for one in psutil.Process().children(recursive=True) if one not in others]
    getattr(processes[depth], mishap)()
    if mishap == "kill":
        assert wait_until(lambda: is_gone(processes[1].pid), 30)
    groups = make_groups(["a" * (1 if is_builtin else 200_000)])
    assert not any(scorer.score(groups, TrainerState()).counts.values())
    assert groups[0].samples[0].reward == 1
    assert "died or froze" in caplog.text
    assert are_gone(processes)


def test_a_fork_that_returns_does_not_answer_for_the_next_batch(in_file, make_groups, open_scorer):
    source = """
        import os
        def reward(completions):
            if os.fork():
                os.wait()
            return [len(text) for text in completions]
    """
    scorer = open_scorer(in_file(source, timeout=20))
    for text in ("a", "bb"):
        groups = make_groups([text])
        scorer.score(groups, TrainerState())
        assert groups[0].samples[0].reward == len(text)


def test_the_seed_holds_from_the_first_call_even_for_a_library_imported_in_it(in_file, make_groups, open_scorer):
    source = """
        import random
        def reward():
            import numpy
            return [random.random(), numpy.random.rand()]
    """
    scorer = open_scorer(in_file(source))

    def drawn(seed):
        groups = make_groups(["a", "b"])
        scorer.score(groups, TrainerState(), seed)
        return [sample.reward for sample in groups[0].samples]

    first = drawn(1)
    assert not set(drawn(2)) & set(first)
    assert drawn(1) == first


@pytest.mark.parametrize("victim", [None, "os.getppid()"])
def test_no_descendant_outlives_its_worker(tmp_path, in_file, make_groups, score, victim):
    """Not even a daemon in a session of its own, nor an orphan in a group of its own when the supervisor is killed."""
    leave = "setpgrp" if victim else "setsid"
    source = f"""
        import os, subprocess, time
        def reward(log):
            subprocess.run(["sh", "-c", "sleep 100 & echo $! >" + log], preexec_fn=os.{leave})
            if victim := {victim}:
                os.kill(victim, 9)
                time.sleep(100)
            return [1]
    """
    with pytest.raises(InputError, match="crashed") if victim else nullcontext():
        score(make_groups(["a"]), in_file(source, args={"log": str(tmp_path / "pid")}))
    assert wait_until(lambda: is_gone(int((tmp_path / "pid").read_text())), 30)


def test_stuck_calls_overlap(tmp_path, in_file):
    source = """
        import pathlib, time
        def reward(mine, other):
            pathlib.Path(mine).touch()
            while not pathlib.Path(other).exists():
                time.sleep(0.01)
            return [1]
    """
    workers = pool.RewardPool(in_file(source).function)
    one, two = tmp_path / "one", tmp_path / "two"
    calls = [RewardCall({"mine": one, "other": two}), RewardCall({"mine": two, "other": one})]
    assert [outcome.scores for outcome in workers.map(calls, timeout=30)] == [[1], [1]]
    workers.close()


def test_a_function_that_never_answers_is_given_up(tmp_path, in_file, make_groups, score, monkeypatch):
    monkeypatch.setattr(runners, "TRIAL_COMPLETIONS", 2)
    source = """
        import time
        def reward(log):
            print(file=open(log, "a"), flush=True)
            time.sleep(600)
    """
    config = in_file(source, timeout=0.2, args={"log": str(tmp_path / "calls")})
    assert score(make_groups(["a"] * 30), config) == (
        [None] * 30,
        {"rewards/reward/timeouts": 0, "rewards/reward/skipped": 30},
    )
    assert len((tmp_path / "calls").read_text()) <= 3


@pytest.mark.parametrize("source", ["import slow\ndef reward(): return [1]", "def reward(): import slow; return [1]"])
def test_a_slow_import_is_no_time_out(tmp_path, in_file, make_groups, score, source):
    (tmp_path / "slow.py").write_text("import part0, part1, part2, part3, part4, part5")
    for number in range(6):
        (tmp_path / f"part{number}.py").write_text("import time; time.sleep(0.25)")
    assert score(make_groups(["a"]), in_file(source, timeout=1))[0] == [1]


def test_the_clock_runs_again_after_an_import(in_file, make_groups, score):
    config = in_file("def reward(): import colorsys, time; time.sleep(20); return [1]", timeout=0.3)
    assert score(make_groups(["a"]), config)[0] == [0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os._exit(3)", "crashed its worker process on data.jsonl, line 2.*status 3"),
        ("os.kill(os.getpid(), 9)", "crashed its worker process on data.jsonl, line 2.*SIGKILL.*memory"),
        ("1 / 0", r"raised ZeroDivisionError on data.jsonl, line 2.*mine.py\", line 4.*1 / 0"),
        ("sys.exit(0)", "raised SystemExit on data.jsonl, line 2"),
    ],
)
def test_a_fault_in_a_worker_names_its_row(in_file, make_groups, score, fault, message):
    source = f"import os, sys\ndef reward(completions):\n  if 'bad' in completions:\n    {fault}\n"
    with pytest.raises(InputError, match=f"(?s)'reward' {message}"):
        score(make_groups(["a"], ["bad"]), in_file(source + "  return [0] * len(completions)"))


def test_a_bad_value_beside_a_hang_names_its_row(in_file, make_groups, score):
    source = """
        import time
        def reward(completions):
            time.sleep(600 * ("hang" in completions))
            return [float(text) for text in completions]
    """
    with pytest.raises(InputError, match=r"returned inf on data\.jsonl, line 3"):
        score(make_groups(["hang"], ["1"], ["inf"]), in_file(source, timeout=0.7))


def test_a_worker_outlives_the_thread_that_started_it_but_not_the_scorer(in_file, make_groups, open_scorer):
    with ThreadPoolExecutor(1) as threads:
        scorer = threads.submit(open_scorer, in_file("import os\ndef reward(): return [os.getpid()]")).result()
    groups = make_groups(["a"])
    scorer.score(groups, TrainerState())
    pid = int(groups[0].samples[0].reward)
    assert pid != os.getpid() and not is_gone(pid)
    scorer.close()
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_stuck_worker_and_its_children_die_with_a_script_that_has_no_main_guard(tmp_path, in_file, ending):
    source = """
        import os, subprocess, sys
        def reward():
            child = subprocess.Popen(["sleep", "60"], start_new_session=True)
            print(os.getppid(), os.getpid(), child.pid)
            9**9**9**9
    """
    (tmp_path / "train.py").write_text(f"""
import signal
from tandem.config.rewards import RewardConfig
from tandem.rewards.scorer import Scorer
from tandem.types import *
signal.signal(signal.SIGINT, signal.default_int_handler)
groups = [Group(Prompt([1], "q"), [Episode(Prompt([1], "q"), [])])]
Scorer([RewardConfig(function={in_file(source).function!r})]).score(groups, TrainerState())
""")
    with subprocess.Popen([sys.executable, tmp_path / "train.py"], stderr=subprocess.PIPE) as trainer:
        pids = [int(pid) for pid in trainer.stderr.readline().split()]
        trainer.send_signal(ending)
        assert len(pids) == 3
        assert wait_until(lambda: all(map(is_gone, pids)), 30)


def test_a_worker_outlasts_sigterm_but_what_it_forks_does_not(in_file, make_groups, score):
    source = """
        import multiprocessing, signal, time
        def reward(completions):
            signal.raise_signal(signal.SIGTERM)
            started = multiprocessing.Event()
            child = multiprocessing.get_context("fork").Process(target=lambda: (started.set(), time.sleep(20)))
            child.start()
            started.wait()
            child.terminate()
            child.join()
            return [child.exitcode] * len(completions)
    """
    assert score(make_groups(["a"]), in_file(source))[0] == [-signal.SIGTERM]
