"""Print the model's answer to one prompt, sampled as in training."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from tandem.config.schema import Config
from tandem.data import prompt_limit
from tandem.data.content import located, read_content, shown
from tandem.errors import InputError
from tandem.run.inputs import Supplied
from tandem.run.start import open_sampler
from tandem.system.images import read_image
from tandem.system.terminal import printable, transcript
from tandem.types import Prompt


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `tandem generate`."""
    parser.add_argument("--prompt", required=True, metavar="TEXT", help="gets the system prompt and the chat template")
    parser.add_argument(
        "--image", action="append", default=[], metavar="FILE", help="goes before the text; may be repeated"
    )
    parser.add_argument("--greedy", action="store_true", help="always take the likeliest token")


def run(config: Config, arguments: Namespace) -> None:
    """Sample one answer, and print it."""
    if not arguments.prompt.strip():
        raise InputError("--prompt is empty. Give it some text.")
    with located("--image"):
        files = [read_image(name, Path()) for name in arguments.image]
    with open_sampler(config, None, Supplied(images=files)) as (session, sampler):
        tokens = session.encoder.tokens(shown(read_content(arguments.prompt), files))
        prompt = Prompt(tokens.ids, arguments.prompt, images=tokens.images)
        limit = prompt_limit(config, session.context)
        if limit is not None and len(prompt.ids) > limit:
            raise InputError(
                f"--prompt has {len(prompt.ids)} tokens, and the limit is {limit}. "
                "Shorten it, or see data.max_prompt_tokens and rollout.max_new_tokens."
            )
        sampling = replace(sampler.sampling, temperature=0.0) if arguments.greedy else sampler.sampling
        (sample,) = sampler.generate([prompt], 1, sampling, ("generate",)).groups[0].samples
    print(transcript(sample).plain if sample.spans is not None else printable(sample.text))
