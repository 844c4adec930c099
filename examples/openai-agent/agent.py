"""An agent on the `openai` client, trained as it is. It needs `pip install openai`."""

import json
from typing import Any

import openai

NUMBER = {"type": "integer"}
PARAMETERS = {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]}
TOOLS = [{"type": "function", "function": {"name": "multiply", "description": "Multiplies.", "parameters": PARAMETERS}}]


async def solve(client: openai.AsyncOpenAI, messages: list[Any]) -> str:
    """An ordinary tool loop, which knows nothing of Tandem."""
    for _ in range(3):
        response = await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
        message = response.choices[0].message
        if not message.tool_calls:
            return message.content or ""
        messages = [*messages, message]
        for call in message.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": run(call.function.arguments)})
    return ""


def run(arguments: str) -> str:
    """The calculator. A model in training makes every kind of mistake, and gets each back as the result."""
    try:
        numbers = json.loads(arguments)
        return str(int(numbers["a"]) * int(numbers["b"]))
    except (KeyError, TypeError, ValueError) as error:
        return f"Error: {error!r}"


async def play(episode: Any) -> float:
    """All that Tandem needs: point the client at the episode, and return the reward."""
    async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        return float(episode.row["answer"] in await solve(client, episode.messages))
