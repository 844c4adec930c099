"""Files, hub data sets and Python objects become rows, rows become prompts, and prompts come in a seeded order."""

from tandem.data.chat import ChatRenderer
from tandem.data.encoder import Encoder
from tandem.data.live import RunStart
from tandem.data.mix import Mix, open_mix, open_rows
from tandem.data.mixed_prompts import MixedPrompts, stream_of
from tandem.data.prompts import Prompts, prompt_limit
from tandem.data.rows import Rows
from tandem.data.stream import PromptStream

__all__ = [
    "ChatRenderer",
    "Encoder",
    "Mix",
    "MixedPrompts",
    "PromptStream",
    "Prompts",
    "Rows",
    "RunStart",
    "open_mix",
    "open_rows",
    "prompt_limit",
    "stream_of",
]
