"""Turns a prompt into token ids, as TRL does."""

from typing import Any

from tandem.config.schema import DataConfig
from tandem.data.content import Content, checked
from tandem.errors import InputError
from tandem.types import Message

# `apply_chat_template` takes these as its own options, so they would never reach the template.
_RESERVED = ("add_generation_prompt", "tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs")


class Encoder:
    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self.tokenizer = tokenizer
        self._system = config.system_prompt
        self._args = config.chat_template_args
        self.template = self._args.get("chat_template") or getattr(tokenizer, "chat_template", None)
        if config.chat is True and not self.template:
            raise InputError("data.chat is true, but the tokenizer has no chat template. Use a chat model or unset it.")
        self._text_is_chat = bool(self.template) and config.chat is not False
        self._known_roles = {"system", "user", "assistant", "tool"}
        for name in self._args:
            if name in _RESERVED or name.startswith("return_"):
                raise InputError(f"data.chat_template_args.{name} is set by Tandem. Remove it.")

    def encode(self, content: Content) -> list[int]:
        return self.encode_all([content])[0]

    def encode_all(self, contents: list[Content]) -> list[list[int]]:
        """Several prompts in one call, which lets the tokenizer use every core."""
        inputs = [self._prepare(content) for content in contents]
        texts = iter(self._encode_texts([item for item in inputs if isinstance(item, str)]))
        chats = iter(self._apply_template([item for item in inputs if not isinstance(item, str)], tokenize=True))
        encoded = [next(texts if isinstance(item, str) else chats) for item in inputs]
        if not all(encoded):
            raise InputError("the tokenizer makes no tokens of this prompt. Correct it or drop the row.")
        return encoded

    def render(self, content: Content) -> str:
        """The text that is tokenized."""
        item = self._prepare(content)
        return item if isinstance(item, str) else self._apply_template([item], tokenize=False)[0]

    def _prepare(self, content: Content) -> Content:
        if isinstance(content, str):
            if not self._text_is_chat:
                return f"{self._system}\n\n{content}" if self._system else content
            content = [{"role": "user", "content": content}]
        for message in content:
            if message["role"] not in self._known_roles:
                self._check_role(message["role"])
        if self._system and all(message["role"] != "system" for message in content):
            return [{"role": "system", "content": self._system}, *content]
        return content

    def _check_role(self, role: str) -> None:
        """Many templates skip a role that they do not know, which would leave the model without the question."""
        if "\ue000" not in self._apply_template([[{"role": role, "content": "\ue000"}]], tokenize=False)[0]:
            raise InputError(f"the chat template ignores the role {role!r}. Use 'system', 'user' or 'assistant'.")
        self._known_roles.add(role)

    def _encode_texts(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        bos, bos_id = self.tokenizer.bos_token, self.tokenizer.bos_token_id
        encoded = self.tokenizer(texts, verbose=False, return_attention_mask=False)["input_ids"]
        # Text that was rendered beforehand has its own BOS, and the tokenizer may have added another.
        return [
            ids[1:] if bos and text.startswith(bos) and ids[:2] == [bos_id, bos_id] else ids
            for text, ids in zip(texts, encoded, strict=True)
        ]

    def _apply_template(self, chats: list[list[Message]], tokenize: bool) -> list[Any]:
        if not chats:
            return []
        if not self.template:
            raise InputError("the prompt is a chat, but the tokenizer has no chat template. Use text or a chat model.")
        try:
            return self.tokenizer.apply_chat_template(
                chats,
                add_generation_prompt=not self._args.get("continue_final_message"),
                tokenize=tokenize,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                **self._args,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"the model's chat template refuses the prompt: {error}. "
                "Check the messages, data.system_prompt and data.chat_template_args."
            ) from error


def render_prompt(content: str | list[Message], tokenizer: Any, config: DataConfig) -> list[int]:
    """The ids that training would use for a finished prompt; `data.prompt_template` is not applied."""
    return Encoder(tokenizer, config).encode(checked(content))
