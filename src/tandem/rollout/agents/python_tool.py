"""The built-in tool `python`, which runs the model's code in the sandbox."""

from contextlib import closing

from tandem.errors import Skip, TandemError
from tandem.rollout.agents.calls import Caller, CallTimeout
from tandem.system.sandbox import run_python


async def python(code: str) -> str:
    """Runs a Python program, and returns what it prints. Each call starts afresh, and has no network.

    Args:
        code: The program.
    """
    try:
        with closing(Caller(timeout=None)) as call:
            result = await call(run_python, str(code))
    except (TandemError, OSError) as error:
        raise Skip(f"the sandbox did not start: {error}") from error
    output = result.stdout + result.stderr
    if result.timed_out:
        raise CallTimeout(result.stderr.strip().rpartition("\n")[2])
    if result.exit_code:
        raise RuntimeError(output or f"The program exited with status {result.exit_code}.")
    return output
