"""`tandem export`: writes the model of any step of a run. The run stays as it is."""

import tempfile
from pathlib import Path

from tandem.errors import InputError
from tandem.run import replay
from tandem.run.checkpoints import TENSORS
from tandem.run.stored_run import StoredRun
from tandem.system import interrupts
from tandem.system.heavy_imports import heavy_imports
from tandem.system.storage import write_folder


def export_checkpoint(run_dir: Path, out: Path, step: int | None, dtype: str, *, as_adapter: bool) -> int:
    """Write the model of this step, or else of the newest intact checkpoint, into `out`. Returns its step."""
    run = StoredRun(run_dir)
    if as_adapter and not run.has_adapters:
        raise InputError(f"--adapter: the run in {run_dir} trains all weights, so it has no adapter. Remove the flag.")
    run.check_step(step or 0)
    run.make_room_for(out)
    start = run.starting_model(needs_weights=run.has_adapters)
    newest = max(run.checkpoints, default=0)
    with interrupts.caught(), run.checkpoint_up_to(newest if step is None else step) as checkpoint:
        if checkpoint is None and step is None:
            raise InputError(f"The run in {run_dir} has no intact checkpoint. Choose a step with --step.")
        wanted = checkpoint[0]["step"] if checkpoint and step is None else step or 0

        def write(folder: Path) -> None:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                if checkpoint and checkpoint[0]["step"] == wanted:
                    tensors = checkpoint[1]
                else:
                    replay.write_tensors(run, checkpoint, wanted, tensors := Path(scratch, TENSORS))
                with heavy_imports():
                    from tandem.trainer.restored import RestoredModel
                model = RestoredModel(start, run.config.lora, tensors, run.settings)
                (model.save_adapter if as_adapter else model.save_model)(folder, dtype)

        write_folder(out, write)
    return wanted
