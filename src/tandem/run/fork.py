"""`tandem fork`: makes a new run folder that is an old run as it was after one of its steps."""

import json
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tandem.config.adapters import saved_base
from tandem.config.files import dump_config, load_config
from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.monitor.reading import IMAGES, step_files
from tandem.run import replay
from tandem.run.checkpoints import TENSORS, Checkpoint, Checkpoints
from tandem.run.folder import FOR_REPLAY, MODEL_SETTINGS
from tandem.run.identity import Identity, model_digests
from tandem.run.migration import position_after
from tandem.run.record import FIXED, Record
from tandem.run.rollouts import json_line, read_samples, samples_file
from tandem.run.stored_batches import Stored, store_batch
from tandem.run.stored_run import StoredRun
from tandem.system import interrupts, storage
from tandem.system.digest import to_json
from tandem.types import Batch

# The other values of a step's line are those of its batch, or are replaced when the batch is trained on.
NOT_OF_THE_BATCH = ("kind", "step", "epoch", "num_tokens", *FOR_REPLAY)


def fork(run_dir: Path, new_dir: Path, step: int, overrides: Mapping[str, Any]) -> None:
    """Write a run folder at this step, whose config.toml has the overrides. The old run stays as it is."""
    run = StoredRun(run_dir)
    run.check_step(step)
    run.make_room_for(new_dir)
    run.starting_model()
    config = load_config(run.config, {**overrides, "run.dir": new_dir})
    before = run.record.identity
    changes = Identity(config, before.digests | model_digests(config.model)).changes_from(before)
    if fixed := [key for key in changes if key.startswith(FIXED)]:
        raise InputError(f"{fixed[0]}: a fork goes on with the run's weights, so this cannot change. Remove it.")
    # Batches that were sampled ahead belong to the settings that sampled them.
    is_changed = any(not key.startswith("run.") for key in changes) or any(
        note["step"] >= step for note in run.record.accepted.values()
    )

    def write(folder: Path) -> None:
        if step:
            _write_checkpoint(run, step, folder, with_batches=not is_changed)
        _copy_records(run, step, folder)
        _record_of_fork(run, step, config).write(folder / "run.json")
        storage.write_text(folder / "config.toml", dump_config(config), private=True)

    with interrupts.caught():
        storage.write_folder(new_dir, write)


def _record_of_fork(run: StoredRun, step: int, config: Config) -> Record:
    """The record keeps the old settings, so that the fork's first start names what has changed."""
    old = run.record
    moved = run.config.model_copy(update={"run": run.config.run.model_copy(update={"dir": config.run.dir})})
    return replace(
        old,
        identity=replace(old.identity, config=moved),
        id=uuid.uuid4().hex[:12],
        finished_step=None,
        extended=False,
        crc32={},
        accepted={revision: note | {"step": min(step, note["step"])} for revision, note in old.accepted.items()},
        forked_from={"id": old.id, "dir": str(run.path), "step": step},
        is_new_fork=True,
    )


def _copy_records(run: StoredRun, step: int, folder: Path) -> None:
    (folder / "metrics.jsonl").write_text("".join(json_line(line) for line in run.log if line["step"] <= step))
    for name in ("rollouts", "evals"):
        for file in (file for saved, file in step_files(run.path / name).items() if saved <= step):
            (folder / name).mkdir(exist_ok=True)
            shutil.copy(run.path / name / file, folder / name)
    if (run.path / IMAGES).is_dir():
        shutil.copytree(run.path / IMAGES, folder / IMAGES)
    for earlier_config in run.path.glob("config-[0-9]*.toml"):
        shutil.copy(earlier_config, folder)
    if run.settings:
        shutil.copytree(run.settings, folder / MODEL_SETTINGS)
    if base := saved_base(run.settings):
        shutil.copytree(base, folder / base.name)
    best = run.path / "best/eval.json"
    if best.exists() and json.loads(best.read_bytes())["step"] <= step:
        shutil.copytree(best.parent, folder / "best")


def _write_checkpoint(run: StoredRun, step: int, folder: Path, *, with_batches: bool) -> None:
    checkpoints = Checkpoints(folder / "checkpoints", keep=1)
    with run.checkpoint_up_to(step) as start:
        if start and start[0]["step"] == step:
            batches = start[0]["batches"] if with_batches else []
            values = start[0] | {"should_stop": False, "batches": batches}
            checkpoints.save(step, to_json(values), lambda target: shutil.copytree(start[1], target))
            return
        batches = _batches_ahead(run, step) if with_batches else []
        updates = replay.write_tensors(run, start, step, folder / TENSORS)
    line = run.steps[step]
    whole = run.record.phase_of(step).config.algorithm.updates_per_step
    values = {
        "step": step,
        "global_step": updates,
        "epoch": line["epoch"],
        "num_input_tokens_seen": line["num_tokens"],
        "should_stop": False,
        "cut_short": line.get("updates", whole) < whole,
        "position": position_after(line, run.path),
        "batches": batches,
        "sampled_under": run.record.revision,
    }
    checkpoints.save(step, to_json(values), (folder / TENSORS).rename)


def _batches_ahead(run: StoredRun, step: int) -> list[Stored]:
    """Collect the batches of the next steps, which under lag were sampled by weights from before this step."""
    batches = []
    for later in range(step + 1, step + 1 + run.config.rollout.max_lag):
        if line := run.steps.get(later):
            groups = read_samples(samples_file(run.path / "rollouts", later))
            metrics = {name: value for name, value in line.items() if name not in NOT_OF_THE_BATCH}
            batches.append(store_batch(Batch(groups, metrics, position_after(line, run.path), line["epoch"])))
            continue
        with run.checkpoint_up_to(later - 1) as checkpoint:
            batches.append(_batch_in(checkpoint, later, run))
    return batches


def _batch_in(checkpoint: Checkpoint | None, step: int, run: StoredRun) -> Stored:
    """Find the batch of a step that the run has not taken."""
    if checkpoint and (found := checkpoint[0]["batches"][step - checkpoint[0]["step"] - 1 :]):
        return found[0]
    latest = max(run.steps) - run.config.rollout.max_lag
    raise InputError(
        f"--step: under rollout.max_lag, the fork needs the samples of step {step}, which the run has not stored yet. "
        f"Choose a step up to {max(0, latest)}, or one that has a checkpoint."
    )
