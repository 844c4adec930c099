import os
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP")
@pytest.mark.parametrize(
    ("variables", "spins"), [({}, 1000), ({"GOMP_SPINCOUNT": "7"}, 7), ({"OMP_WAIT_POLICY": "passive"}, 0)]
)
def test_threads_spin_briefly_unless_the_user_says_otherwise(variables, spins):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    environment = clean | variables | {"OMP_DISPLAY_ENV": "verbose"}
    command = [sys.executable, "-c", "import tandem, torch"]
    settings = subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr
    assert f"GOMP_SPINCOUNT = '{spins}'" in settings
