import sys

import pytest

from tests.launch.processes import run_alone

SCRIPT = """
import sys, time
from tandem.errors import TandemError
from tandem.launch import group, ranks
from tandem.types import DeviceAssignment

ranks.SECONDS_TO_CONNECT = 3
group._count_ranks = lambda *_: time.sleep(600)  # so the other rank's first sum never completes
try:
    with ranks.Ranks(2, DeviceAssignment(threads=1)) as held:
        held.start()
except TandemError as error:
    print(error)
"""


@pytest.mark.slow
def test_a_first_collective_that_hangs_ends_soon_and_names_the_fix(tmp_path):
    (tmp_path / "hang.py").write_text(SCRIPT)
    printed = run_alone(sys.executable, tmp_path / "hang.py").stdout
    assert "first collective" in printed and "NCCL_P2P_DISABLE=1" in printed and "--shm-size" in printed
