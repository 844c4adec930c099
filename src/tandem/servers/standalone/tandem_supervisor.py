"""Runs a server, and ends it with all its processes once its owner has gone, even by SIGKILL.

It leads a process group of its own. Arguments: the owner's pid, the seconds the server gets to end by itself, and the
server's command. The server's output passes through it, because engines print their keys.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
from typing import IO


def main(owner: int, grace: float, command: list[str]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # the trainer saves first, and then dismisses its servers
        signal.signal(number, signal.SIG_IGN)
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        copier = threading.Thread(target=copy_without_token, args=(server.stdout,), daemon=True)
        copier.start()
        # The owner writes to standard input to end the server, and its death closes the pipe, unless it has forked.
        while server.poll() is None and os.getppid() == owner and not select.select([0], [], [], 0.2)[0]:
            pass
        if server.poll() is None:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(grace)
            server.kill()
            server.wait()
        else:
            copier.join(1)
            print(f"The server ended with status {server.returncode}.", flush=True)
    except OSError as error:
        print(error, flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)


def copy_without_token(output: IO[bytes]) -> None:
    token = os.environ.get("TANDEM_TOKEN", "").strip().encode()
    for line in output:
        with contextlib.suppress(OSError):  # a full disk must not block the server
            os.write(1, line.replace(token, b"<token>") if token else line)


if __name__ == "__main__":
    main(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
