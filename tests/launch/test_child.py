"""A child's supervisor cleans up even if it has been stopped."""

import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.launch.processes import is_gone, wait_until

OWNER = """
import os
from tandem.system.child import Child

child = Child(["sleep", "60"])
exec(input())
input()
"""


@pytest.mark.parametrize("ending", ["os._exit(1)", "child.dismiss()"])
def test_a_stopped_supervisor_ends_with_its_owner_or_when_it_is_dismissed(ending):
    with subprocess.Popen([sys.executable, "-c", OWNER], stdin=subprocess.PIPE, text=True) as owner:
        family = psutil.Process(owner.pid)
        assert wait_until(lambda: len(family.children(recursive=True)) == 2, 60)
        supervisor, command = family.children(recursive=True)
        supervisor.suspend()
        assert wait_until(lambda: supervisor.status() == psutil.STATUS_STOPPED, 60)
        try:
            print(ending, file=owner.stdin, flush=True)
            assert wait_until(lambda: is_gone(supervisor.pid) and is_gone(command.pid), 20)
        finally:
            owner.kill()
            with suppress(psutil.NoSuchProcess):
                supervisor.kill()
