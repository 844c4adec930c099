"""How the known model families write tool calls, as fields of a response template for transformers' parser."""

from typing import Any

Fields = dict[str, dict[str, Any]]

THINKING_OPENERS = r"<think>|<\|channel>thought"  # with which a chat template may begin the reply for the model

_NAME = r"(?P<name>[\w.-]+)"
_KEY = r"(?P<key>[^<>\n]+)"
_END = r"(?=\s*(?:<[^<>]*>)?\Z)"  # of the reply, before its stop token
_THINK = {"open": "<think>", "close_pattern": r"</think>\s*"}


def _calls(opening: str, closing: str, function: Any = None, **parser: Any) -> Fields:
    """Describe calls that each have their name in `opening`, and then by default their arguments as JSON."""
    transform = {"type": "function", "function": function or {"name": "{name}", "arguments": "{content}"}}
    field = {"open_pattern": rf"\n?{opening}", "close_pattern": rf"{closing}\s*", "transform": transform}
    return {"tool_calls": field | {"content": "json", "repeats": True} | parser}


def _tagged_calls(opening: str, argument: str, closing: str) -> Fields:
    """Describe calls with each argument between tags. White space in a value is kept."""
    arguments = {"tag_pattern": argument, "value_parser": {"name": "text", "args": {"strip": False}}}
    return _calls(opening, closing, content="xml-inline", content_args=arguments)


def _listed_calls(opening: str, closing: str, content: str) -> Fields:
    """Describe one list that has all the calls."""
    function = {"name": "{name}", "arguments": "{arguments}"}
    return _calls(opening, closing, function, content=content, repeats=False, transform_each=True)


CALL_FORMATS: dict[str, Fields] = {
    "Hermes, Qwen2.5 and Qwen3": _calls("<tool_call>", "</tool_call>", "{content}"),
    "Qwen3-Coder, Qwen3.5, Nemotron and Seed": _tagged_calls(
        rf"<(?:seed:)?tool_call>\s*<function={_NAME}>",
        rf"<parameter={_KEY}>\n?(?P<value>.*?)\n?</parameter>",
        r"</(?:seed:)?tool_call>",
    ),
    "GLM and Laguna": _tagged_calls(
        rf"<tool_call>\s*{_NAME}", rf"<arg_key>{_KEY}</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>", "</tool_call>"
    ),
    "MiniMax": _tagged_calls(
        rf'(?:<minimax:tool_call>\s*)?<invoke name="{_NAME}">',
        rf'<parameter name="{_KEY}">(?P<value>.*?)</parameter>',
        r"</invoke>(?:\s*</minimax:tool_call>)?",
    ),
    "Llama": _calls(rf'\{{\s*"name"\s*:\s*"{_NAME}"\s*,\s*"parameters"\s*:', rf"\}}{_END}"),
    "Mistral": _calls(rf"\[TOOL_CALLS\]\s*{_NAME}\s*\[ARGS\]", rf"(?:(?=\[TOOL_CALLS\])|{_END})"),
    "Earlier Mistral and Nemotron, and Jamba": _listed_calls(
        r"(?:\[TOOL_CALLS\]|<TOOLCALL>|<tool_calls>)", rf"(?:</TOOLCALL>|</tool_calls>|{_END})", "json"
    ),
    "DeepSeek": _calls(  # its tags have full-width bars, and low blocks between their words
        rf"(?:<.tool.calls.begin.>)?<.tool.call.begin.>(?:function<.tool.sep.>{_NAME}\s*```json|{_NAME}<.tool.sep.>)",
        r"(?:```)?<.tool.call.end.>(?:\s*<.tool.calls.end.>)?",
    ),
    "LFM": _listed_calls(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", "python-call-list") | {"thinking": _THINK},
    "Gemma": {
        "reasoning_content": {"open": "<|channel>thought", "close_pattern": r"<channel\|>\s*"},
        **_calls(
            rf"<\|tool_call>call:{_NAME}",
            r"<tool_call\|>",
            content_args={"string_delims": [['<|"|>', '<|"|>']], "unquoted_keys": True},
        ),
    },
    "gpt-oss": {
        "thinking": {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
        "content": {"open": "<|channel|>final<|message|>", "close": ["<|return|>", "<|end|>"]},
        **_calls(rf"to=functions\.{_NAME}(?:[^<]|<\|(?:channel|constrain)\|>)*<\|message\|>", r"<\|call\|>"),
    },
}


def response_template(fields: Fields, stop_pattern: str, has_think_tags: bool) -> dict[str, Any]:
    """Complete a family's fields with those for the thinking and the text of a reply."""
    usual: Fields = {"content": {"close_pattern": stop_pattern, "content_args": {"strip": False}}}
    if has_think_tags and "thinking" not in fields:
        usual["reasoning_content"] = _THINK
    start = rf"\A.*?(?=(?:(?:{THINKING_OPENERS})\s*)?\Z)"
    return {"defaults": {"role": "assistant"}, "start_anchor_pattern": start, "fields": usual | fields}
