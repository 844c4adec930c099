"""TRL's `checkpoint-N` folders: a model for `from_pretrained`, the trainer's state, and what resuming needs."""

import datetime
import json
import logging
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.run.checkpoints import TENSORS, Checkpoint, read_checkpoint
from tandem.run.folder import RunFolder
from tandem.run.identity import Identity
from tandem.run.record import Record
from tandem.system import storage

logger = logging.getLogger(__name__)

TRAINER_STATE = "trainer_state.json"
RESUME = "resume"  # in a checkpoint-N: Tandem's own checkpoint, and the run's run.json


class OutputDir(RunFolder):
    """A run folder that also has `checkpoint-N` folders, and resumes from whichever checkpoint a script names."""

    def __init__(self, config: Config, resume_from: Any, *, has_newest_commit: bool) -> None:
        """`resume_from` is a checkpoint's folder, True for the newest, or anything false to begin anew."""
        super().__init__(config, restart=not resume_from, accept_changes=True)
        self._resume_from = resume_from
        self._has_newest_commit = has_newest_commit  # the model is the hub's latest, as the script names no revision
        self._checkpoint: Checkpoint | None = None
        self._continues_this_run = False
        self.saved_state: dict[str, Any] = {}  # the `TrainerState` of the checkpoint, where it has one

    def earlier_run(self, identity: Identity) -> Record | None:
        """Return the run that the chosen checkpoint belongs to. Its rewards may differ, as they often keep counts."""
        self.restart = True
        super().earlier_run(identity)  # for its checks of the folder
        if not self._resume_from:
            return None
        self._checkpoint, chosen = self._choose()
        record = Record.read(chosen / "run.json" if chosen.name == RESUME else chosen.parents[1] / "run.json", identity)
        self._continues_this_run = self._record.exists() and Record.read(self._record).id == record.id
        if self._continues_this_run:
            record = Record.read(self._record, identity)
        first, now = record.identity.config.model, identity.config.model
        if self._has_newest_commit and first.name == now.name and first.revision not in (now.revision, "main"):
            raise InputError(
                f"model: {now.name} has changed on the Hub since this run began. To go on with the run's own model, "
                f'pass model_init_kwargs={{"revision": "{first.revision}"}}.'
            )
        # After a kill there may be no trainer_state.json. That of the checkpoint before still knows the best model.
        earlier = [folder for folder in self._numbered() if _number(folder) <= self._checkpoint[0]["global_step"]]
        beside = [chosen.parent] if chosen.name == RESUME else earlier[-1:] if self._continues_this_run else []
        for file in filter(Path.exists, (folder / TRAINER_STATE for folder in [*beside, chosen])):
            self.saved_state = json.loads(file.read_text(encoding="utf-8"))
        record.identity = _with_permitted_changes(record.identity, identity)
        try:
            record.alterations(identity, accepted=True)
        except InputError as error:
            raise InputError(f"{error}\nIn a script, remove resume_from_checkpoint to begin anew.") from None
        return record

    def checkpoint_of(self, earlier: Record | None) -> Checkpoint | None:
        """The checkpoint that the script chose."""
        return self._checkpoint

    def begin(
        self, identity: Identity, earlier: Record | None, from_python: list[str], started: datetime.datetime, step: int
    ) -> None:
        """Move aside the checkpoints that this run will not pass through, and then begin as any run does."""
        if earlier is not None and self._continues_this_run:
            self._set_aside_later_checkpoints()
        elif earlier is not None:
            self._move_aside()
        super().begin(identity, earlier, from_python, started, step)

    def folder_of(self, update: int) -> Path:
        """Return the folder for the checkpoint after this number of updates."""
        return self.path / f"checkpoint-{update}"

    def write_checkpoint(self, update: int, write: Callable[[Path], None], step: int | None) -> None:
        """Write a `checkpoint-N`, whole or not at all. `write` fills it, and Tandem's checkpoint of `step` joins it."""

        def write_all(folder: Path) -> None:
            write(folder)
            if step is not None and (own := self.checkpoints.by_step().get(step)):
                shutil.copytree(own, folder / RESUME, copy_function=_link_or_copy)
                shutil.copy(self._record, folder / RESUME)

        storage.write_folder(self.folder_of(update), write_all)

    def remove_old_checkpoints(self, limit: int | None, newest: Path, best: str | None) -> None:
        """Remove `checkpoint-N` folders until `limit` are left. The newest and the best always stay."""
        folders = [folder for folder in self._numbered() if _number(folder) <= _number(newest)]
        spare = [folder for folder in folders[:-1] if str(folder) != best]
        for folder in spare[: max(0, len(folders) - limit) if limit else 0]:
            storage.remove(folder)

    def _choose(self) -> tuple[Checkpoint, Path]:
        """Choose the checkpoint to resume from. Returns it with the folder that holds Tandem's own part of it."""
        if self._resume_from is True:
            newest = self.checkpoints.newest()
            last = [folder for folder in self._numbered() if (folder / RESUME).is_dir()][-1:]
            if newest and all(_number(folder) <= newest[0]["global_step"] for folder in last):
                return newest, newest[1].parent
            if not last:
                raise InputError(f"resume_from_checkpoint: there is no checkpoint in {self.path} yet. Remove it.")
            path = last[0]
        elif isinstance(self._resume_from, str | os.PathLike):
            path = Path(self._resume_from).expanduser().resolve()
        else:
            raise InputError(f"resume_from_checkpoint: should be True or a folder, not {self._resume_from!r:.60}.")
        for folder in (path / RESUME, path):
            if (folder / TENSORS).is_dir():
                return read_checkpoint(folder), folder
        newest = self.checkpoints.newest()  # with save_only_model, the state is only there
        if newest and path.is_dir() and path == self.folder_of(newest[0]["global_step"]).resolve():
            return newest, newest[1].parent
        if not path.is_dir():
            kept = ", ".join(folder.name for folder in self._numbered()) or "no checkpoint"
            raise InputError(f"resume_from_checkpoint: there is no folder {path}. {self.path} has {kept}.")
        raise InputError(
            f"resume_from_checkpoint: {path} holds no optimizer state of Tandem's; TRL wrote it, or save_only_model "
            "was set. To go on from its weights, pass it as `model`, with another output_dir."
        )

    def _set_aside_later_checkpoints(self) -> None:
        assert self._checkpoint is not None
        values = self._checkpoint[0]
        later = [folder for folder in self._numbered() if _number(folder) > values["global_step"]]
        later += [folder for step, folder in self.checkpoints.by_step().items() if step > values["step"]]
        if later:
            aside = self.next_aside()
            for folder in later:
                folder.rename(aside / folder.name)
            logger.warning(f"The checkpoints after update {values['global_step']} are now in {aside}.")

    def _contents(self) -> list[str]:
        """List all that moves aside with a run. A `checkpoint-N` that is being resumed stays, whoever wrote it."""
        in_use = self._checkpoint[1].resolve().parents if self._checkpoint else ()
        return [folder.name for folder in self._numbered() if folder.resolve() not in in_use] + super()._contents()

    def _numbered(self) -> list[Path]:
        return sorted((path for path in self.path.glob("checkpoint-*") if path.is_dir() and _number(path)), key=_number)


def _number(folder: Path) -> int:
    found = re.fullmatch(r"checkpoint-(\d+)", folder.name)
    return int(found[1]) if found else 0


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no hard links
        shutil.copy(source, target)


def _with_permitted_changes(before: Identity, now: Identity) -> Identity:
    """Return the earlier identity, with the present value of whatever a script may change without a warning."""
    free: tuple[str, ...] = ("rewards.", "rollout.")
    config = before.config
    if "lora.peft_config" not in before.digests:  # the checkpoint has the weights, and is often passed as `model` too
        free += ("model",)
        config = config.with_model(name=now.config.model.name, revision=now.config.model.revision)
        if before.digests.get("model.name") != now.digests.get("model.name") or config != before.config:
            logger.warning(
                f"The run began with other weights, from {before.config.model.name}. The checkpoint replaces what is "
                "trained; frozen weights and any KL reference come from the model that is passed now."
            )
    kept = {key: value for key, value in before.digests.items() if not key.startswith(free)}
    taken = {key: value for key, value in now.digests.items() if key.startswith(free)}
    return replace(before, config=config, digests=kept | taken)
