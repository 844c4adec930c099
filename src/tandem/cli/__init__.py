"""The `tandem` command. Each module here is one subcommand, with `add_arguments` and `run`."""

import argparse
import io
import logging
import sys
from collections.abc import Sequence

from tandem.cli import check, evaluate, generate, train
from tandem.config.files import load_config
from tandem.config.keys import parse_value
from tandem.errors import InputError, TandemError
from tandem.monitor.terminal import printable

COMMANDS = {"train": train, "check": check, "generate": generate, "eval": evaluate}
OVERRIDES = "Any config key can be overridden: --optimizer.lr 1e-5, --rewards.0.weight 2, --data.eval none."


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes characters that the locale may not have
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = _Notices()
    logging.getLogger("tandem").addHandler(handler)
    try:
        rest, overrides = _take_overrides(sys.argv[1:] if argv is None else argv)
        arguments = _parser().parse_args(rest)
        COMMANDS[arguments.command].run(load_config(arguments.config, overrides), arguments)
    except TandemError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 1
    finally:
        logging.getLogger("tandem").removeHandler(handler)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tandem", description="Train language models with GRPO.", epilog=OVERRIDES)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, epilog=OVERRIDES, allow_abbrev=False
        )
        command.add_argument("config", metavar="CONFIG", help="a TOML or YAML file")
        module.add_arguments(command)
    return parser


def _take_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, object]]:
    """Every flag that is not one of the commands' own names a config key."""
    words, rest, overrides = iter(argv), [], {}
    for word in words:
        flag, equals, text = word.partition("=")
        if not flag.startswith("--") or flag in ("--help", "--restart"):
            rest.append(word)
            continue
        value = text if equals else next(words, None)
        if value is None or (not equals and flag != "--prompt" and value.startswith("--")):
            raise InputError(f"{flag} needs a value, as in `--run.steps 40` or `--data.shuffle false`.")
        if flag == "--prompt":
            rest.append(f"{flag}={value}")
        else:
            key = flag.removeprefix("--").replace("-", "_")
            overrides[key] = parse_value(key, value)
    return rest, overrides


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the live display replaces sys.stderr to keep its bar last.
        print(f"note: {printable(record.getMessage())}", file=sys.stderr)
