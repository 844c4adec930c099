"""A run folder that is only read, by `tandem export`, `fork` and `replay`. Its run may still be going."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tandem.config.model import ModelConfig
from tandem.errors import InputError
from tandem.run.checkpoints import Checkpoint, Checkpoints, fault_of, open_intact
from tandem.run.folder import CONTENTS, MODEL_SETTINGS, read_log
from tandem.run.identity import Identity, model_digests
from tandem.run.pinning import pin
from tandem.run.record import Record
from tandem.system.lock import in_use
from tandem.system.storage import recover, writing

logger = logging.getLogger(__name__)


class StoredRun:
    """A run's record, log and checkpoints, and the model that it started from."""

    def __init__(self, path: Path) -> None:
        """Raises InputError if the folder holds no run."""
        if not (path / "run.json").is_file():
            outer = next((folder for folder in path.parents if (folder / "run.json").is_file()), None)
            hint = f"Name {outer}, and choose a step with --step." if outer else "Name the run.dir of a run."
            raise InputError(f"{path} is not a run folder: there is no run.json in it. {hint}")
        self.path = path
        self.record = Record.read(path / "run.json")
        self.config = self.record.identity.config
        self.checkpoints = Checkpoints(path / "checkpoints", keep=0).by_step()
        self.log = read_log(path)
        self.steps = {line["step"]: line for line in self.log if line["kind"] == "step"}
        self.settings = path / MODEL_SETTINGS if (path / MODEL_SETTINGS).is_dir() else None
        self.has_adapters = bool(self.config.lora) or "lora.peft_config" in self.record.identity.digests
        self._has_its_start = self._find_start()

    def check_step(self, step: int, first: int = 0) -> None:
        """Raise InputError unless the run has taken this step."""
        if not first <= step <= (last := max([0, *self.steps, *self.checkpoints])):
            raise InputError(f"--step: the run in {self.path} has no step {step}. Choose from {first} to {last}.")

    def make_room_for(self, folder: Path) -> None:
        """See that `write_folder` can write a new folder here, and clear up after an attempt that was killed."""
        if any(folder.is_relative_to(self.path / name) for name in CONTENTS):
            raise InputError(f"{folder} is the run's own to write. Name another folder.")
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} exists, and is not an empty folder. Name a new one, or remove it.")
        with writing(folder):
            recover(folder)

    @contextmanager
    def checkpoint_up_to(self, step: int) -> Iterator[Checkpoint | None]:
        """Open the newest intact checkpoint of this step or an earlier one. The run will not delete it meanwhile."""
        for folder in reversed([folder for saved, folder in self.checkpoints.items() if saved <= step]):
            with in_use(folder):
                if (fault := fault_of(folder)) is None:
                    yield open_intact(folder)
                    return
            logger.warning(f"{folder} {f'is damaged: {fault}' if folder.exists() else 'was deleted'}.")
        yield None

    def starting_model(self, *, needs_weights: bool = True) -> ModelConfig:
        """Find the model that the run started from. If its weights are not needed, a model of the run will do."""
        if self._has_its_start:
            return self.config.model
        for own in () if needs_weights else (self.path / "model", self.path / "best"):
            if (own / "config.json").is_file():
                return ModelConfig(name=str(own))
        name = self.config.model.name
        fault = "has changed" if Path(name).exists() else "is gone"
        raise InputError(f"model.name: the run started from {name}, which {fault}. Put that model back.")

    def _find_start(self) -> bool:
        """Look for the starting model where it was, and where it would be if the whole project has moved."""
        names = [self.config.model.name]
        if "model.name" in self.record.identity.digests:
            moved = self.path / os.path.relpath(names[0], self.config.run.dir)
            names = [name for name in (*names, str(moved.resolve())) if Path(name).is_dir()]
        for name in names:
            config = pin(self.config.with_model(name=name), self.record.commits, resumes=True)
            now = Identity(config, model_digests(config.model))
            record = Record.read(self.path / "run.json", now)
            if now.digests.items() <= record.identity.digests.items():
                self.config = config
                record.identity, record.commits = replace(record.identity, config=config), self.record.commits
                self.record = record
                return True
        return False
