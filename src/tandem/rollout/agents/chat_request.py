"""A request to the chat endpoint. Each of its fields is honoured, overridden with a notice, or refused by name."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from tandem.data.content import template_options
from tandem.errors import InputError

MODEL = "policy"
# The trainer must draw as the generator did, so the config sets these for the whole run.
OVERRIDDEN = {"temperature", "top_p", "top_k", "min_p", "seed"}
OVERRIDDEN |= {"presence_penalty", "frequency_penalty", "repetition_penalty"}
# These are about accounts, storage and caches, and change no reply.
WITHOUT_EFFECT = {"user", "safety_identifier", "metadata", "store", "service_tier", "priority", "request_id"}
WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention", "cache_salt"}
USUAL_VALUES = {"add_generation_prompt": True, "skip_special_tokens": True, "modalities": ["text"]}
USUAL_VALUES |= dict.fromkeys(["logprobs", "top_logprobs", "echo", "ignore_eos", "min_tokens"], False)
USUAL_VALUES |= dict.fromkeys(["continue_final_message", "include_stop_str_in_output", "use_beam_search"], False)

_FREELY = "is not supported, because the model must be trained on what it samples freely."
FORCED_CALL = (
    f'tool_choice: forcing a call {_FREELY} Send "auto". In smolagents, pass tool_choice="auto" to the model. '
    "In LangChain, remove response_format or tool_choice. "
    "In the OpenAI Agents SDK, remove ModelSettings.tool_choice."
)
FORCED_FORMAT = (
    f"response_format: forcing a format {_FREELY} Ask for it in the prompt, and parse the reply. "
    "In pydantic-ai, remove PromptedOutput or NativeOutput from output_type. In LangChain, remove response_format or "
    "with_structured_output. In the OpenAI Agents SDK, remove output_type."
)
OTHER_API = (
    "This API is not supported: the endpoint serves /chat/completions and /models. In the OpenAI Agents SDK, use "
    "OpenAIChatCompletionsModel. In pydantic-ai, use OpenAIChatModel. In LangChain, set use_responses_api=False."
)

_Count = Annotated[int, Field(ge=1, strict=True)]
_Text = Annotated[str, Field(min_length=1, max_length=4096)]


class ChatRequest(BaseModel):
    """The fields that are honoured."""

    model_config = ConfigDict(extra="allow")

    model: str = MODEL
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    n: Annotated[_Count, Field(le=64)] | None = None
    stop: _Text | Annotated[list[_Text], Field(max_length=64)] | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    response_format: Any = None

    @property
    def overridden(self) -> set[str]:
        """The fields whose values the config's replace."""
        return {name for name, value in (self.model_extra or {}).items() if name in OVERRIDDEN and value is not None}

    @property
    def template_args(self) -> dict[str, Any]:
        """Its arguments for the chat template, which vLLM and SGLang take in the same way."""
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return template_options({"chat_template_kwargs": effort | (self.chat_template_kwargs or {})})

    def check(self) -> None:
        """Raise InputError for the first field that cannot be honoured."""
        if self.tool_choice not in (None, "auto", "none"):
            raise InputError(FORCED_CALL)
        if self.response_format not in (None, {"type": "text"}):
            raise InputError(FORCED_FORMAT)
        for name, value in (self.model_extra or {}).items():
            is_idle = value in (None, [], {}, USUAL_VALUES.get(name))
            if not is_idle and name not in OVERRIDDEN | WITHOUT_EFFECT:
                fix = "Remove it, or move it into chat_template_kwargs if it is for the chat template."
                raise InputError(f"{name}: this field is not supported. {fix}")
