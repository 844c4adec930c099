"""What a model wrote reaches a terminal as text, whichever way the user's program has set up its logging."""

import subprocess
import sys

import pytest

SCRIPT = r"""
import logging
import tandem.run.inputs
from tandem import TandemError

{setup}
logging.getLogger("tandem.rewards").info("unasked")
logging.getLogger("{logger}").warning("logged %s", "\x1b[2J", exc_info=ValueError("\x1b]0;title\x07"))
raise TandemError("raised \x1b[2J")
"""


@pytest.mark.parametrize(
    ("setup", "logger"),
    [
        ("", "tandem.rewards"),
        ("logging.basicConfig()", "tandem.rewards"),
        ("logging.getLogger('tandem').addHandler(logging.StreamHandler())", "tandem.rewards"),
        ("", "asyncio"),
    ],
)
def test_warnings_and_errors_are_escaped_and_printed_once(setup, logger):
    script = SCRIPT.format(setup=setup, logger=logger)
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "\x1b" not in printed and "unasked" not in printed
    assert printed.count(r"logged \x1b[2J") == printed.count(r"Error: \x1b]0;title\x07") == 1
    assert r"TandemError: raised \x1b[2J" in printed
