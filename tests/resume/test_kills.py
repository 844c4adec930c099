import sys

import pytest

from tests import preloaded


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kills", "scenarios"),
    [(5, ["plain", "lag-1-kl", "lag-2-lora-mu", "resampling"]), (2, ["lag-1-server", "two-shards"])],
)
def test_a_run_that_is_killed_again_and_again_ends_as_one_that_was_left_alone(kills, scenarios):
    command = [sys.executable, "-m", "tests.resume.kills", str(kills), *scenarios]
    done = preloaded.run(command, timeout=900)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count(f" | {kills} | ") >= done.stdout.count("identical") == len(scenarios)
