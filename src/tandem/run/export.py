"""`tandem export`: chooses a checkpoint, and finds the model that its run started from. The run stays as it is."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tandem.config.locations import check_model
from tandem.config.model import ModelConfig
from tandem.errors import InputError, TandemError
from tandem.run.checkpoints import TENSORS, Checkpoints, fault_of
from tandem.run.folder import CONTENTS, MODEL_SETTINGS
from tandem.run.identity import Identity, model_digests
from tandem.run.record import Record
from tandem.system.heavy_imports import heavy_imports
from tandem.system.storage import recover, write_folder, writing

logger = logging.getLogger(__name__)


def export_checkpoint(run_dir: Path, out: Path, step: int | None, dtype: str, *, as_adapter: bool) -> int:
    """Write the checkpoint of this step, or else the newest intact one, into `out`. Returns its step."""
    if not (run_dir / "run.json").is_file():
        outer = next((folder for folder in run_dir.parents if (folder / "run.json").is_file()), None)
        hint = f"Name {outer}, and choose a checkpoint with --step." if outer else "Name the run.dir of a run."
        raise InputError(f"{run_dir} is not a run folder: there is no run.json in it. {hint}")
    record = Record.read(run_dir / "run.json")
    config = record.identity.config
    has_adapters = bool(config.lora) or "lora.peft_config" in record.identity.digests
    if as_adapter and not has_adapters:
        raise InputError(f"--adapter: the run in {run_dir} trains all weights, so it has no adapter. Remove the flag.")
    _check_target(out, run_dir)
    with _held_checkpoint(run_dir, step) as (step, checkpoint):
        start = _starting_model(run_dir, record, has_adapters)
        with heavy_imports():
            from tandem.trainer.restored import RestoredModel
        settings = run_dir / MODEL_SETTINGS
        model = RestoredModel(start, config.lora, checkpoint / TENSORS, settings if settings.is_dir() else None)
        recover(out)  # an export that was killed
        write_folder(out, lambda folder: (model.save_adapter if as_adapter else model.save_model)(folder, dtype))
    return step


def _check_target(out: Path, run_dir: Path) -> None:
    if any(out.is_relative_to(run_dir / name) for name in CONTENTS):
        raise InputError(f"{out} is the run's own to write. Name another folder.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists, and is not an empty folder. Name a new one, or remove it.")
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def _held_checkpoint(run_dir: Path, step: int | None) -> Iterator[tuple[int, Path]]:
    """An intact checkpoint and its step."""
    kept = Checkpoints(run_dir / "checkpoints", keep=0).by_step()
    if not kept:
        hint = "Its final model is in model/." if (run_dir / "model").is_dir() else "See run.checkpoint_every."
        raise InputError(f"The run in {run_dir} has no checkpoint. {hint}")
    if step is not None and step not in kept:
        raise InputError(f"--step: there is no checkpoint of step {step}. Choose from {', '.join(map(str, kept))}.")
    for candidate in reversed(kept) if step is None else [step]:
        with _linked(kept[candidate], run_dir) as folder:
            if (fault := fault_of(folder)) is None:
                yield candidate, folder
                return
        logger.warning(f"{kept[candidate]} {f'is damaged: {fault}' if kept[candidate].exists() else 'was deleted'}.")
    raise TandemError(f"Nothing is exported, because {'no checkpoint is' if step is None else 'it is not'} intact.")


@contextmanager
def _linked(checkpoint: Path, run_dir: Path) -> Iterator[Path]:
    """Hard links to a checkpoint's files, which last if a running run deletes it. Where none can be made, itself."""
    links = None
    try:
        with suppress(OSError):
            links = Path(tempfile.mkdtemp(prefix=".export-", dir=run_dir))
            checkpoint = shutil.copytree(checkpoint, links / checkpoint.name, copy_function=os.link)
        yield checkpoint
    finally:
        if links:
            shutil.rmtree(links, ignore_errors=True)


def _starting_model(run_dir: Path, record: Record, has_adapters: bool) -> ModelConfig:
    """The model that has what a checkpoint lacks: the config, the tokenizer and any frozen weights."""
    config = record.identity.config
    if "model.name" not in record.identity.digests:
        check_model("model.name", config.model.name, config.model.revision)
        return config.model
    moved = run_dir / os.path.relpath(config.model.name, config.run.dir)  # along with the whole project
    for name in (config.model.name, str(moved.resolve())):
        model = config.with_model(name=name).model
        now = Identity(config.with_model(name=name), model_digests(model))
        if now.digests and now.digests.items() <= Record.read(run_dir / "run.json", now).identity.digests.items():
            check_model("model.name", model.name, model.revision)
            return model
    for own in () if has_adapters else (run_dir / "model", run_dir / "best"):  # no trained weight is read from it
        if (own / "config.json").is_file():
            return ModelConfig(name=str(own))
    fault = "has changed" if Path(config.model.name).exists() else "is gone"
    raise InputError(f"model.name: the run started from {config.model.name}, which {fault}. Put that model back.")
