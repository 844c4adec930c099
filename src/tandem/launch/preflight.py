"""What each machine says of itself before a run, and whether those reports make one sound cluster."""

import contextlib
import os
import platform
import secrets
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from tandem.errors import InputError
from tandem.launch.hardware import GIB, Hardware, listed_gpus, this_machine, torch_build
from tandem.launch.layouts import count
from tandem.system.digest import digest

LIBRARIES = ("transformers", "peft", "numba", "triton")  # beside PyTorch, those that decide what a rank computes
SECONDS_TO_APPEAR = 20  # for a new file on a network file system


@dataclass
class NodeReport:
    """One machine's account of itself."""

    hostname: str
    gpus: list[str]
    cores: int
    memory: float | None
    versions: dict[str, str]
    problems: list[str]  # each follows the machine's name in a sentence
    settings: dict[str, str] = field(default_factory=dict)  # digests of what every machine must have alike

    @property
    def head_name(self) -> str:
        """Its name in messages, if it is rank 0's machine."""
        return f"node 0 ({self.hostname})"

    @property
    def hardware(self) -> Hardware:
        """Its devices."""
        return Hardware(tuple(self.gpus), self.cores, self.memory)

    @property
    def devices(self) -> str:
        """Its devices, in words."""
        size = f" of {self.memory / GIB:.0f} GiB" if self.memory else ""
        return f"{count(len(self.gpus), 'GPU')}{size}" if self.gpus else f"no GPU and {count(self.cores, 'core')}"


def hostname() -> str:
    """This machine's name, as the scheduler knows it."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def inspect_node(marker: str | None, gpus_wanted: int | None = None) -> NodeReport:
    """Report on this machine. It must see the `marker` file, if there is one, and have the GPUs that it was given."""
    hardware = this_machine()
    versions = {"Python": ".".join(platform.python_version_tuple()[:2]), "torch": torch_build()["__version__"]}
    versions |= {name: _version_of(name) for name in LIBRARIES}
    versions["Tandem"] = f"source {_source_digest()}"
    problems = [_gpu_problem(len(hardware.gpus), gpus_wanted), marker and _folder_problem(Path(marker))]
    found = list(filter(None, problems))
    return NodeReport(hostname(), list(hardware.gpus), hardware.cores, hardware.memory, versions, found)


def faults(reports: Mapping[str, NodeReport]) -> list[str]:
    """List what is wrong, a line for each fault. The reports are by the machines' names, with rank 0's first."""
    (first, ours), *others = reports.items()
    found = [f"{name} {problem}" for name, report in reports.items() for problem in report.problems]
    for name, theirs in others:
        if libraries := [key for key, version in ours.versions.items() if theirs.versions.get(key) != version]:
            there = ", ".join(f"{key} {theirs.versions.get(key)}" for key in libraries)
            here = ", ".join(f"{key} {ours.versions[key]}" for key in libraries)
            found.append(f"{name} has {there}, and {first} has {here}. Install the same on every machine.")
        if keys := sorted({key for key, _ in ours.settings.items() ^ theirs.settings.items()}):
            found.append(
                f"{name} and {first} differ in {', '.join(keys)}. Run the same command on every machine, with the "
                "same files at the same paths."
            )
        if bool(theirs.gpus) != bool(ours.gpus) and not (theirs.problems or ours.problems):
            found.append(
                f"{name} has {theirs.devices}, and {first} has {ours.devices}. Check `nvidia-smi` and "
                "CUDA_VISIBLE_DEVICES on the one without GPUs."
            )
    return found


def refusal(found: list[str]) -> InputError:
    """The error for a cluster with these faults."""
    return InputError("\n  ".join(["The machines are not ready for this run:", *found]))


@contextlib.contextmanager
def marker_in(folder: Path) -> Iterator[str]:
    """Put a new file in the run folder for the length of the block, for the other machines to look for."""
    marker = folder.absolute() / f".shared-{secrets.token_hex(8)}"
    is_new = not folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        marker.touch()
    except OSError as error:
        raise InputError(f"run.dir: cannot write in {folder}: {error.strerror}. Choose another.") from None
    try:
        yield str(marker)
    finally:
        with contextlib.suppress(OSError):
            marker.unlink()
            if is_new:
                folder.rmdir()


def appears(file: Path) -> bool:
    """Wait for a file that another machine has just made, and return whether it can be seen from this one."""
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not os.path.exists(file):  # noqa: PTH110  # which, unlike Path's, is False without permission
        if time.monotonic() > deadline:
            return False
        for folder in (file.parent.parent, file.parent):  # listing them makes NFS forget that a name was absent
            with contextlib.suppress(OSError):
                list(folder.iterdir())
        time.sleep(0.5)
    return True


def _gpu_problem(found: int, wanted: int | None) -> str | None:
    listed = listed_gpus() or ()
    if wanted == 0 or found >= max(wanted or 0, len(listed)):
        return None
    if found < (wanted or 0):
        asked = f"cluster.gpus_per_node is {wanted}"
    else:
        asked = f"CUDA_VISIBLE_DEVICES is {','.join(listed)}"
    fix = "Check `nvidia-smi` there, the GPUs that the job or container asked for, and that PyTorch is a CUDA build."
    return f"can use {count(found, 'GPU')}, although {asked}. {fix} To train on CPUs, set cluster.gpus_per_node = 0."


def _folder_problem(marker: Path) -> str | None:
    if not appears(marker):
        return (
            f"does not see the run folder, {marker.parent}. Put run.dir on a file system that every machine mounts at "
            "that path."
        )
    if not os.access(marker.parent, os.W_OK):
        return (
            f"cannot write in the run folder, {marker.parent}. Run as the same user everywhere, and mount it writable."
        )
    return None


def _version_of(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _source_digest() -> str:
    """In the place of a version number, which two checkouts may share."""
    return digest(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))[:8]
