"""run.json: marks a folder as a run, says what the run is, and decides what a new command may do with it."""

import datetime
import json
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tandem.config.schema import LENGTHS, Config
from tandem.errors import InputError
from tandem.run.checksums import Checksums
from tandem.run.identity import Identity
from tandem.run.migration import FORMAT, check_format, upgrade_record
from tandem.run.pinning import Commits
from tandem.system.storage import write_text

# A checkpoint means nothing with other values of these.
FIXED = ("model.name", "model.revision", "model.base_revision", "model.quantize", "lora.")


@dataclass(frozen=True)
class Phase:
    """The settings under which a run took its steps, from one start of it to the next that changed any."""

    after_step: int
    max_steps: int  # the run's length in updates
    config: Config


@dataclass
class Record:
    """What run.json holds: the run's identity, its id, and whether it has finished."""

    identity: Identity
    started: datetime.datetime  # the first start
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])
    revision: int = 0  # how many times changes were accepted
    finished_step: int | None = None
    extended: bool = False  # it had finished, and was made longer
    commits: Commits = field(default_factory=dict)  # to which hub revisions are pinned
    crc32: Checksums = field(default_factory=dict)  # of a finished run's models
    # By revision: the `step` after which it applies, and the keys of the `digests` that changed.
    accepted: dict[str, dict[str, Any]] = field(default_factory=dict)
    phases: list[Phase] = field(default_factory=list)
    forked_from: dict[str, Any] | None = None  # the other run's `id` and `dir`, and the last `step` that they share
    is_new_fork: bool = False  # it has not been started yet, and its first start accepts changes
    notices: list[str] = field(default_factory=list)  # what the user is told when the run next goes on

    @classmethod
    def read(cls, file: Path, now: Identity | None = None) -> "Record":
        """Read run.json. Pass `now` if the record is to be compared with it. Raises InputError if it is damaged."""
        try:
            values = json.loads(file.read_text(encoding="utf-8"))
            check_format(values, file)
            values = upgrade_record(values, now)
            required = {name: values[name] for name in ("id", "revision", "finished_step", "extended")}
            identity = {name: values[name] for name in ("config", "digests")}
            return TypeAdapter(cls).validate_python(values | required | {"identity": identity})
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"run.dir: cannot read {file}: {cause}. Restore it, or pass --restart.") from error

    def write(self, file: Path) -> None:
        """Replace run.json."""
        own = {name: value for name, value in vars(self).items() if name != "identity"}
        values = {"format": FORMAT, **own, **vars(self.identity)}
        write_text(file, json.dumps(values, default=_as_json), private=True)

    def phase_of(self, step: int) -> Phase:
        """Find the settings of a step. Step 0 has the first ones."""
        earlier = [phase for phase in self.phases if phase.after_step < max(1, step)]
        return earlier[-1] if earlier else Phase(0, 1, self.identity.config)

    def is_finished(self, now: Identity) -> bool:
        """Whether `now` asks for nothing more than the run has done."""
        before = self.identity.config.run
        after = now.config.run
        lengths = [(getattr(before, key), getattr(after, key)) for key in LENGTHS]
        no_longer = all(old == new or (old and new and new < old) for old, new in lengths)
        return self.finished_step is not None and no_longer

    def has_another_length(self, now: Identity) -> bool:
        """Whether `now` gives the run's length differently."""
        return any(getattr(self.identity.config.run, key) != getattr(now.config.run, key) for key in LENGTHS)

    def alterations(self, now: Identity, accepted: bool) -> dict[str, str]:
        """The changes that would alter the run. Raises unless there are none or they may be made."""
        changes = now.changes_from(self.identity)
        # A decaying rate depends on the length, but a finished run can only go on by stretching it.
        if self.finished_step is not None or now.config.optimizer.schedule == "constant":
            changes = {key: change for key, change in changes.items() if key.removeprefix("run.") not in LENGTHS}
        fixed = any(key.startswith(FIXED) for key in changes)
        if changes and (fixed or not accepted):
            go_on = "" if fixed else "--accept-changes to go on with them, "
            raise InputError(
                f"run.dir: {now.config.run.dir} holds a run that these changes would alter:\n"
                + "".join(f"  {key}: {change}\n" for key, change in changes.items())
                + f"Pass {go_on}--restart to move that run aside and begin anew, or choose another run.dir."
            )
        return changes


def _as_json(value: Config | Phase | datetime.datetime) -> Any:
    if isinstance(value, Config):
        return value.model_dump(mode="json", exclude_none=True)
    return vars(value) if isinstance(value, Phase) else value.isoformat()
