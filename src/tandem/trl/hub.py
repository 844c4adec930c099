"""The model card, and uploads to the Hugging Face Hub."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard, ModelCardData

from tandem.errors import TandemError
from tandem.run.folder import MODEL_SETTINGS
from tandem.trl.checkpoints import RESUME, TRAINER_STATE
from tandem.trl.options import Options

logger = logging.getLogger(__name__)

# Copies of the weights, and records that hold the user's data or paths.
NOT_UPLOADED = [
    *(
        f"{name}/*"
        for name in ("checkpoints", "model", "adapter", "best", "previous", "rollouts", "evals", "servers", "slurm")
    ),
    f"{MODEL_SETTINGS}/*",
    *("checkpoint-*", "base-*", "wandb/*", "run.json", "config*.toml", "report.html", "_*", ".*"),
]


def write_model_card(folder: Path, name: str, base: str, dataset: str | None, tags: Sequence[str]) -> None:
    """Write README.md, with the metadata by which the Hub links a model to its base and its data."""
    on_hub = not Path(base).exists()  # the Hub refuses a card whose base model is a path
    metadata = ModelCardData(
        model_name=name,
        base_model=base if on_hub else None,
        datasets=dataset if dataset and not Path(dataset).exists() else None,
        library_name="transformers",
        tags=list(dict.fromkeys(["generated_from_trainer", "grpo", "tandem", *tags])),
    )
    data = f" on `{dataset}`" if dataset else ""
    text = f"This is `{base if on_hub else Path(base).name}`, trained{data} with GRPO by Tandem."
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "README.md").write_text(f"---\n{metadata.to_yaml()}\n---\n\n# {name}\n\n{text}\n", encoding="utf-8")


def drop_local_base(file: Path) -> None:
    """Take a folder out of a card's metadata, where peft names it as the base model. The Hub would refuse the card."""
    card = ModelCard.load(file, ignore_metadata_errors=True)
    if isinstance(base := card.data.base_model, str) and Path(base).exists():
        card.data.base_model = None
        card.data.tags = [tag for tag in card.data.tags or () if not tag.endswith(base)]
        card.save(file)


class Hub:
    """The repository that a trainer uploads to."""

    def __init__(self, args: Options) -> None:
        self.args = args
        self.repo_id: str | None = None
        self._api = HfApi()
        self._uploads: list[Future[Any]] = []

    @property
    def uploads_checkpoints(self) -> bool:
        """Whether each checkpoint is to be uploaded, and there is a repository for it."""
        return self.repo_id is not None and self.args.push_to_hub and self.args.hub_strategy != "end"

    def create(self, token: str | None = None, private: bool | None = None) -> str:
        """Make the repository unless it exists, and return its full name."""
        args = self.args
        name = args.hub_model_id or Path(str(args.output_dir)).expanduser().absolute().name
        private = args.hub_private_repo if private is None else private
        with _reporting():
            made = self._api.create_repo(name, token=token or args.hub_token, private=private, exist_ok=True)
        self.repo_id = made.repo_id
        return made.repo_id

    def upload(self, folder: Path, message: str | None, token: str | None = None, **options: Any) -> Any:
        """Upload a folder in one commit. `options` are those of `HfApi.upload_folder`."""
        options = {"ignore_patterns": NOT_UPLOADED} | options
        options["revision"] = options.get("revision") or self.args.hub_revision
        repo_id = self.repo_id or self.create(token)
        with _reporting():
            return self._api.upload_folder(
                repo_id=repo_id,
                folder_path=folder,
                commit_message=message,
                token=token or self.args.hub_token,
                **options,
            )

    def upload_checkpoint(self, folder: Path) -> None:
        """Start the uploads that `hub_strategy` asks for. The folder must stay until `wait` has returned."""
        strategy = self.args.hub_strategy
        message = f"Training in progress, {folder.name}"
        parts: list[dict[str, Any]] = [{"ignore_patterns": [f"{RESUME}/*", TRAINER_STATE, "README.md"]}]
        if strategy in ("checkpoint", "all_checkpoints"):
            place = "last-checkpoint" if strategy == "checkpoint" else folder.name
            parts.append({"ignore_patterns": [], "path_in_repo": place})
        self._uploads += [self.upload(folder, message, run_as_future=True, **part) for part in parts]

    def wait(self) -> None:
        """Wait for the uploads of checkpoints. One that fails is a warning."""
        while self._uploads:
            with only_warning(), _reporting():
                self._uploads.pop(0).result()


@contextmanager
def only_warning() -> Iterator[None]:
    """Turn a failed upload into a warning. It is for those that `push_to_hub=True` makes without being asked."""
    try:
        yield
    except _UploadFailed as error:
        logger.warning(str(error))


class _UploadFailed(TandemError):
    """The Hub refused, or could not be reached."""


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of the Hub's library, of its HTTP client, or of the disk
        raise _UploadFailed(
            f"push_to_hub: nothing was uploaded: {' '.join(str(error).split()):.400}\n"
            "Check hub_model_id, the network and `hf auth login`. The files stay in output_dir."
        ) from error
