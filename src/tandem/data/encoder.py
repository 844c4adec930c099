"""Turns a prompt into token ids, as TRL does."""

import datetime
import math
from collections.abc import Mapping
from typing import Any

from tandem.config.data import DataConfig
from tandem.data.chat import ChatRenderer
from tandem.data.content import Content, read_content
from tandem.errors import InputError
from tandem.types import Message

_WINDOW = 2**16  # characters; a tokenizer takes some hundred bytes of memory for each
_MARGIN = 1024  # tokens after a cut in the text, which may differ from those of the whole text


class Encoder:
    """Gives a prompt its system message and its chat template, if it is to have them, and tokenizes it."""

    def __init__(self, tokenizer: Any, config: DataConfig, started: datetime.datetime | None = None) -> None:
        self.tokenizer = tokenizer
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
            return self.chat.text(self.messages(content), options)
        return f"{self.system_prompt}\n\n{content}" if self.system_prompt else str(content)

    def encode(self, content: Content, options: Mapping[str, Any] | None = None, limit: float = math.inf) -> list[int]:
        """The prompt's ids. Of one far longer than `limit` it gives only the end, which is still longer."""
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


def render_prompt(content: str | list[Message], tokenizer: Any, config: DataConfig) -> list[int]:
    """The ids that training would use for a finished prompt; `data.prompt_template` is not applied."""
    return Encoder(tokenizer, config).encode(read_content(content))
