"""Turns a prompt into token ids, as TRL does."""

import datetime
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tandem.config.data import DataConfig
from tandem.data.chat import ChatRenderer
from tandem.data.content import Content
from tandem.data.messages import image_parts, images_of
from tandem.errors import CannotShowImages, InputError
from tandem.types import ImageFile, Message, Tokens

if TYPE_CHECKING:
    from tandem.model.processor import Processor

_WINDOW = 2**16  # characters; a tokenizer takes some hundred bytes of memory for each
_MARGIN = 1024  # tokens after a cut in the text, which may differ from those of the whole text


class Encoder:
    """Gives a prompt its system message and its chat template, if it is to have them, and tokenizes it."""

    def __init__(
        self,
        tokenizer: Any,
        config: DataConfig,
        started: datetime.datetime | None = None,
        processor: "Processor | None" = None,
    ) -> None:
        """Without a `processor` it encodes only text."""
        self.tokenizer = tokenizer
        self.processor = processor
        # Why no image can be shown, if none can. A run adds the reasons that lie in its settings and its models.
        self.obstacle = processor.obstacle if processor else "its processor was not loaded."
        self.chat = ChatRenderer(tokenizer, config.chat_template_args, started)
        self.system_prompt = config.system_prompt
        if config.chat is True and not self.chat.has_template:
            raise InputError("data.chat is true, but the tokenizer has no chat template. Use a chat model or unset it.")
        self._text_is_chat = self.chat.has_template and config.chat is not False

    def is_chat(self, content: Content) -> bool:
        """Whether the prompt gets the chat template."""
        return self._text_is_chat or not isinstance(content, str)

    def messages(self, content: Content) -> list[Message]:
        """The prompt as a chat, with `data.system_prompt` unless it has a system message."""
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if self.system_prompt and all(message["role"] != "system" for message in messages):
            return [{"role": "system", "content": self.system_prompt}, *messages]
        return messages

    def render(self, content: Content, options: Mapping[str, Any] | None = None) -> str:
        """The text that is tokenized. `options` are the row's arguments for the chat template."""
        if self.is_chat(content):
            messages = self.messages(content)
            self.check_images(messages)
            return self.chat.text(messages, options)
        return f"{self.system_prompt}\n\n{content}" if self.system_prompt else str(content)

    def tokens(self, content: Content, options: Mapping[str, Any] | None = None, limit: float = math.inf) -> Tokens:
        """What the model reads of a prompt: as `encode`, but with its images."""
        if isinstance(content, str) or not (files := images_of(content)):
            return self.locate(self.encode(content, options, limit), [])
        return self.with_images(self.render(content, options), files, partial(self._tokenize, is_chat=True))

    def with_images(self, text: str, files: Sequence[ImageFile], tokenize: Callable[[str], list[int]]) -> Tokens:
        """Tokenize a rendered chat, with the placeholders of its images."""
        return self.locate(tokenize(self.expand(text, files)), files)

    def shows_images(self) -> bool:
        """Whether the run can show images to its model."""
        return not self.obstacle

    def check_images(self, messages: list[Message]) -> None:
        """Refuse messages with images, if the run cannot show any."""
        if self.obstacle and image_parts(messages):
            raise CannotShowImages(f"an image cannot be shown to the model: {self.obstacle}")

    def expand(self, text: str, files: Sequence[ImageFile]) -> str:
        """Give each image of a rendered chat its placeholders."""
        return self.processor.expand(text, files) if self.processor else text

    def locate(self, ids: list[int], files: Sequence[ImageFile]) -> Tokens:
        """Find the images among the ids of an expanded text."""
        return self.processor.locate(ids, files) if self.processor else Tokens(ids)

    def without(self, tokens: Tokens, cut: slice) -> Tokens:
        """Leave out as many tokens as `cut` spans, from its start on. A prompt with images loses only plain text."""
        if not tokens.images:
            return Tokens(tokens.ids[: cut.start] + tokens.ids[cut.stop :])
        markup = self.tokenizer.added_tokens_decoder
        in_images = {place for image in tokens.images for place in range(image.start, image.stop)}
        _, ending = self.chat.frame
        places = range(cut.start, len(tokens) - len(self.tokenizer.encode(ending, add_special_tokens=False)))
        text = [place for place in places if place not in in_images and tokens.ids[place] not in markup]
        gone = set(text[: cut.stop - cut.start])
        if len(gone) == len(text):
            raise InputError(
                "its images leave no room for its text. Raise data.max_prompt_tokens, or make the images smaller with "
                "model.processor_args."
            )
        images = tuple(image.moved(-sum(place < image.start for place in gone)) for image in tokens.images)
        return Tokens([token for place, token in enumerate(tokens.ids) if place not in gone], images)

    def encode(self, content: Content, options: Mapping[str, Any] | None = None, limit: float = math.inf) -> list[int]:
        """The ids of a prompt's text. Of one far longer than `limit` it gives only the end, which is still longer."""
        text = self.render(content, options)
        window = _WINDOW
        ids = self._tokenize(text[-window:], self.is_chat(content))
        while window < len(text) and len(ids) <= limit + _MARGIN:
            window *= 2
            ids = self._tokenize(text[-window:], self.is_chat(content))
        if not ids:
            raise InputError("the tokenizer makes no tokens of this prompt. Correct it or drop the row.")
        return ids

    def _tokenize(self, text: str, is_chat: bool) -> list[int]:
        ids = self.tokenizer.encode(text, add_special_tokens=not is_chat, verbose=False)
        # Text that was rendered beforehand has its own BOS, and the tokenizer may have added another.
        bos = self.tokenizer.bos_token
        has_two = not is_chat and bos and text.startswith(bos) and ids[:2] == [self.tokenizer.bos_token_id] * 2
        return ids[1:] if has_two else ids
