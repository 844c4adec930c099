"""The model's processor: it turns an image into the tower's pixels, and into placeholders among the text's tokens."""

import importlib
import inspect
import itertools
import sys
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import transformers

from tandem.config.adapters import lineage
from tandem.config.model import ModelConfig
from tandem.errors import CannotShowImages, InputError, TandemError, did_you_mean
from tandem.model.weight_files import file_of
from tandem.system.images import decode_image, image_size
from tandem.types import Image, ImageFile, Tokens

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")


class Processor:
    """Wraps the processor of `transformers`, which is loaded when the first image needs it."""

    def __init__(self, config: ModelConfig, architecture: Any, given: Any = None) -> None:
        """`given` is a script's own processor, which takes the place of the one in the model's files."""
        self.config = config
        self.placeholder = image_token_of(architecture)
        self.is_changed = bool(given or config.processor_args)  # it is not what its files say
        self._architecture_type = type(architecture)
        self._given = given
        self._expansions: dict[tuple[int, int], tuple[str, int]] = {}  # by an image's size: text, and placeholders

    def __deepcopy__(self, memo: dict[int, Any]) -> "Processor":
        return self

    @property
    def obstacle(self) -> str | None:
        """Why the model reads no images. None if it does."""
        fix = "Choose a vision-language model, or remove the images."
        return f"{self.config.name} reads only text. {fix}" if self.placeholder is None else None

    @cached_property
    def inner(self) -> Any:
        """The processor of `transformers`."""
        try:
            return self._given or _load(self.config, _class_for(self._architecture_type))
        except TandemError:
            raise
        except Exception as error:  # a damaged folder can fail anywhere in transformers
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise InputError(f"model.name: cannot load the image processor of {self.config.name}: {cause}") from error

    def inputs(self, files: Sequence[ImageFile]) -> Any:
        """Process images without any text around them. The result has their pixels, ids and replacement texts."""
        images, text = [list(map(decode_image, files))], [self.inner.image_token * len(files)]
        try:
            return self.inner(
                images=images,
                text=text,
                add_special_tokens=False,
                return_text_replacement_offsets=True,
                return_tensors="pt",
            )
        except (TypeError, ValueError) as error:  # such as an image that is too narrow
            raise InputError(f"the model's processor refuses the image: {error}") from None

    def expand(self, text: str, files: Sequence[ImageFile]) -> str:
        """Replace the mark that the chat template has written for each image by that image's placeholders."""
        if not files:
            return text
        first, *others = text.split(mark := self.inner.image_token)
        if len(others) > len(files):
            raise InputError(
                f"the text has {mark!r}, which is the model's mark for an image. Remove it. To choose an image's "
                'place, put a part {"type": "image"} into the message.'
            )
        if len(others) < len(files):
            raise CannotShowImages("the chat template leaves out an image. Put it into a user's message.")
        return first + "".join(self._expansion(file)[0] + rest for file, rest in zip(files, others, strict=True))

    def locate(self, ids: list[int], files: Sequence[ImageFile]) -> Tokens:
        """Find the images among the tokens of an expanded text. No placeholder may be left over."""
        places = [place for place, token in enumerate(ids) if token == self.placeholder]
        ends = [0, *itertools.accumulate(self._expansion(file)[1] for file in files)]
        if len(places) != ends[-1]:
            raise InputError(
                f"the text has {len(places)} of the model's placeholders for images, and its images need {ends[-1]}. "
                "Remove that token from the text, and give images in a column `image` or `images`."
            )
        spans = ((places[first], places[stop - 1] + 1) for first, stop in itertools.pairwise(ends))
        images = (Image(start, stop - start, file) for (start, stop), file in zip(spans, files, strict=True))
        return Tokens(ids, tuple(images))

    def _expansion(self, file: ImageFile) -> tuple[str, int]:
        size = image_size(file)
        if size not in self._expansions:
            inputs = self.inputs([file])
            count = int((inputs["input_ids"] == self.placeholder).sum())
            if not count:
                raise InputError(f"the processor of {self.config.name} does not write the model's image_token_id.")
            self._expansions[size] = inputs["text_replacement_offsets"][0][0]["replacement"], count
        return self._expansions[size]


def image_token_of(architecture: Any) -> int | None:
    """Return the id of the placeholder that stands for a part of an image. None for a model that reads only text."""
    return getattr(architecture, "image_token_id", None) if hasattr(architecture, "vision_config") else None


def _class_for(architecture_type: type) -> type:
    kind = transformers.PROCESSOR_MAPPING[architecture_type]
    if kind.__name__ != "PixtralProcessor" or not getattr(kind, "is_dummy", False):
        return kind
    # Its file needs torchvision only to import one function, which the file of Pillow's image processor has too.
    package = "transformers.models.pixtral"
    sys.modules[f"{package}.image_processing_pixtral"] = importlib.import_module(
        f"{package}.image_processing_pil_pixtral"
    )
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[f"{package}.image_processing_pixtral"]


def _load(config: ModelConfig, kind: type) -> Any:
    """Load a processor for images alone, on Pillow. Videos need torchvision, which also resizes in its own way."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    own = next((each for each in lineage(config) if any(file_of(each, name) for name in PROCESSOR_FILES)), None)
    if own is None:
        raise InputError(f"model.name: {config.name} has no {PROCESSOR_FILES[0]}. Save its processor beside it.")
    options = {"revision": own.revision, "trust_remote_code": False}
    arguments = inspect.signature(kind).parameters
    for_images = {name: value for name, value in config.processor_args.items() if name not in arguments}
    images = AutoImageProcessor.from_pretrained(own.name, backend="pil", **options, **for_images)
    known = [*images.valid_kwargs.__annotations__, *arguments]
    for name in for_images.keys() - known:
        raise InputError(f"model.processor_args.{name}: the processor has no such setting.{did_you_mean(name, known)}")

    for name in for_images.keys() & getattr(kind, "images_kwargs", {}).keys():
        raise InputError(f"model.processor_args.{name}: a {kind.__name__} sets this itself in each call. Remove it.")

    lenient: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    parts = {name: False for name in lenient.get_attributes() if name != "tokenizer"} | {"image_processor": images}
    others = {name: value for name, value in config.processor_args.items() if name in arguments}
    return lenient.from_pretrained(own.name, **options, **parts, **others)
