"""A `tandem serve` on a generator node."""

import subprocess
import sys
from pathlib import Path

import httpx

from tandem.launch.slurm.commands import Step
from tandem.launch.slurm.survey import Node
from tandem.system.network import TOKEN_VARIABLE, url_of
from tandem.types import Seat

# Slurm sends it to every step at once, and the trainer may need its servers to finish the step that it then saves.
OUTLASTING_SIGTERM = ["sh", "-c", 'trap "" TERM; exec "$@"', "server"]


class Server:
    def __init__(self, config_file: Path, node: Node, index: int, seat: Seat, token: str) -> None:
        self.node, self.port = node, node.ports[index]
        self.url = url_of(node.address, self.port)
        self.log = config_file.with_name(f"server-{node.name}-{index}.log")
        # Through `env`, because Slurm sets the visible devices anew for each step.
        seating = [f"OMP_NUM_THREADS={seat.threads}"]
        seating += [f"CUDA_VISIBLE_DEVICES={','.join(seat.devices)}"] if seat.devices else []
        serve = [sys.executable, "-m", "tandem", "serve", str(config_file), "--run.threads", str(seat.threads)]
        with self.log.open("ab") as log:
            self.step = Step(
                f"server-{node.name}-{index}",
                [node.name],
                [*OUTLASTING_SIGTERM, "env", *seating, *serve, "--host", node.address, "--port", str(self.port)],
                variables={TOKEN_VARIABLE: token},
                output=log,
                errors=subprocess.STDOUT,
            )

    def is_healthy(self) -> bool:
        try:
            # With trust_env it would go through the site's proxy.
            return httpx.get(f"{self.url}/health", timeout=5, trust_env=False).status_code == 200
        except httpx.HTTPError:
            return False

    def obituary(self) -> str:
        tail = self.log.read_text(errors="replace").splitlines()[-15:]
        heading = f"The server on {self.node.name} ({self.url}) exited with status {self.step.process.returncode}."
        return "\n  ".join([f"{heading} The end of {self.log}:", *tail])
