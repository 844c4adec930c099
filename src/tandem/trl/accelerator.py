"""What scripts use of `trainer.accelerator`: which process this is, and waiting for the others."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch

from tandem.errors import InputError
from tandem.launch.launcher import Launcher


class NoSuchMember(InputError, AttributeError):
    """TRL has this member, and Tandem does not. `hasattr` says False."""


class Accelerator:
    """Stands in for accelerate's `Accelerator` and its state. Tandem places and synchronizes the model itself."""

    deepspeed_plugin = None
    fsdp_plugin = None

    def __init__(self) -> None:
        self._launcher = launcher = Launcher.find()
        self.num_processes = launcher.size if launcher else 1
        self.process_index = launcher.rank if launcher else 0
        self.local_process_index = launcher.local_rank if launcher else 0
        self.is_main_process = self.process_index == 0
        self.is_local_main_process = self.local_process_index == 0
        self._is_alone = launcher is None

    @contextmanager
    def leading(self) -> Iterator[None]:
        """Mark a call of the trainer. The other ranks follow this one, which alone runs rewards and callbacks."""
        before = self._is_alone
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = before

    @property
    def device(self) -> torch.device:
        """This process's device."""
        return torch.device("cuda", self.local_process_index) if torch.cuda.is_available() else torch.device("cpu")

    @property
    def state(self) -> Self:
        """This object itself, since it has all that scripts read of accelerate's state."""
        return self

    @property
    def distributed_type(self) -> str:
        """The value of accelerate's `DistributedType`."""
        return "NO" if self.num_processes == 1 else "MULTI_GPU" if torch.cuda.is_available() else "MULTI_CPU"

    def print(self, *values: Any, **options: Any) -> None:
        """Print once on each machine."""
        if self.is_local_main_process:
            print(*values, **options)

    def unwrap_model(self, model: Any, *_: Any, **__: Any) -> Any:
        """Return the model, which is never wrapped."""
        return model

    def wait_for_everyone(self) -> None:
        """Return once every process has called this."""
        if self._launcher is None or self._is_alone:
            return
        from tandem.launch import group

        store = group.next_rendezvous(self._launcher)
        store.add("arrived", 1)
        while store.add("arrived", 0) < self.num_processes:
            time.sleep(0.05)
        store.add("left", 1)
        while self.is_main_process and store.add("left", 0) < self.num_processes:  # it may hold the store
            time.sleep(0.05)

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Run the block on the main process, and then on the others."""
        if not self.is_main_process:
            self.wait_for_everyone()
        yield
        if self.is_main_process:
            self.wait_for_everyone()

    local_main_process_first = main_process_first

    @contextmanager
    def split_between_processes(self, inputs: Any, **_: Any) -> Iterator[Any]:
        """Yield all the inputs. It is refused unless this process is the only one that runs the block."""
        if not self._is_alone:
            raise InputError("accelerator.split_between_processes: do the work under accelerator.is_main_process.")
        yield inputs

    def gather(self, values: Any, **_: Any) -> Any:
        """Return the values as they are. It is refused unless this process has them all."""
        if not self._is_alone:
            raise InputError("accelerator.gather: only rank 0 has results. Use them under accelerator.is_main_process.")
        return values

    gather_for_metrics = gather

    def end_training(self) -> None:
        """Do nothing: each call of the trainer cleans up after itself."""

    def __getattr__(self, name: str) -> Any:
        raise NoSuchMember(f"accelerator.{name}: is not supported, because Tandem does not train through accelerate.")
