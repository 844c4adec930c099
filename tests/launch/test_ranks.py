import signal
import sys
from pathlib import Path

import pytest

from tests.launch.processes import run_alone, torchrun

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("rank_script.py")


def spawned(scenario, count, **options):
    return run_alone(sys.executable, SCRIPT, scenario, count, **options)


def test_ranks_come_and_go_in_one_process_stay_on_loopback_and_outlast_signals():
    done = spawned("plain,unstarted,signals", 2, new_interpreters=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == ["total 3", "total 3", "saved 3", "listening on 127.0.0.1"]


def test_the_error_of_the_rank_that_failed_comes_first_and_alone():
    done = spawned("raises", 3)
    assert done.returncode == 1
    assert done.stderr.startswith("Rank 2 failed:\nTraceback")
    assert done.stderr.endswith("error: Rank 2 failed: ZeroDivisionError: the first cause\n")
    assert done.stderr.count("Traceback") == 1


@pytest.mark.parametrize(
    ("scenario", "count", "message"),
    [
        ("killed", 3, "Rank 2 was killed by SIGKILL"),
        ("waiting", 2, "Rank 1 exited with status 7"),
        ("deaf", 2, "Rank 1 exited with status 7"),
    ],
)
def test_a_death_ends_the_run_whatever_rank_0_is_doing(scenario, count, message):
    done = spawned(scenario, count)
    assert done.returncode == 1
    assert done.stderr.startswith(message)
    assert done.stderr.splitlines()[-1].startswith(f"error: {message}")


@pytest.mark.parametrize(("scenario", "rank", "printed"), [("hangs", 0, []), ("slow-then-hangs", 2, ["slow 6"])])
def test_a_rank_that_hangs_is_named_with_its_line_but_slow_work_is_no_hang(scenario, rank, printed):
    done = spawned(f"{scenario}{rank}", 3)
    assert (done.returncode, done.stdout.splitlines()) == (1, ["total 6", *printed])
    line = SCRIPT.read_text().splitlines().index("            time.sleep(600)") + 1
    assert done.stderr.splitlines()[-1].startswith(f"error: Rank {rank} hangs at {SCRIPT}:{line}, in hang. The others")


def test_a_frozen_rank_is_named_even_between_commands():
    done = spawned("frozen", 2)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: Rank 1 is frozen")


def test_a_pickle_that_no_rank_has_signed_is_not_opened():
    done = spawned("forged", 2)
    assert done.stdout.splitlines() == ["total 3", "unpickled from rank 0"]
    assert done.returncode == 1 and "was not signed" in done.stderr


def test_an_error_of_rank_0_stays_its_own():
    done = spawned("mistake", 2)
    assert (done.returncode, done.stderr) == (2, "error: rank 0's own mistake\n")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a follower must be able to run Python in order to exit")
def test_no_follower_outlives_a_sigkill_of_rank_0():
    assert spawned("orphans", 2).returncode == -signal.SIGKILL


def test_under_torchrun_sessions_follow_each_other_and_a_failure_comes_first():
    done = run_alone(*torchrun(2), SCRIPT, "plain,unstarted,plain,raises", 2)
    assert done.returncode == 1
    assert done.stdout.splitlines() == ["total 3"] * 3
    before, _, after = done.stderr.partition("Rank 1 failed:\nTraceback")
    assert "Traceback" not in before
    assert "ZeroDivisionError: the first cause" in after
