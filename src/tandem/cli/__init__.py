"""The `tandem` command. Each module here is one subcommand, with `add_arguments` and `run`."""

import argparse
import io
import logging
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from tandem.cli import check, evaluate, export, fork, generate, init, plan, replay, report, serve, train
from tandem.config.files import load_config
from tandem.config.keys import parse_value
from tandem.errors import InputError, TandemError, printable
from tandem.launch import ranks
from tandem.system.storage import naming_a_full_disk

ON_RANKS = {"check": check, "generate": generate, "eval": evaluate}  # `train` finds its place by itself
WITH_CONFIG = {"train": train, **ON_RANKS, "plan": plan, "serve": serve}
COMMANDS = {"init": init, **WITH_CONFIG, "export": export, "fork": fork, "replay": replay, "report": report}
WITH_OVERRIDES = {*WITH_CONFIG, "fork"}
OVERRIDES = "Any config key can be overridden: --optimizer.lr 1e-5, --rewards.0.weight 2, --data.eval none."


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status: 2 for bad input, and 1 for any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes characters that the locale may not have
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = _Notices()
    logging.getLogger("tandem").addHandler(handler)
    try:
        with naming_a_full_disk(Path()):
            _run(list(sys.argv[1:] if argv is None else argv))
    except TandemError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as signal:
        print(f"interrupted by {str(signal) or 'SIGINT'}", file=sys.stderr)
        return 1
    except Exception:
        print(printable(traceback.format_exc()), end="", file=sys.stderr)  # it may quote a model or a tool
        return 1
    finally:
        logging.getLogger("tandem").removeHandler(handler)
    return 0


def _run(argv: list[str]) -> None:
    parser, commands = _parsers()
    name = argv[0] if argv else ""
    rest, overrides = _take_overrides(argv, commands[name]) if name in WITH_OVERRIDES else (argv, {})
    arguments = parser.parse_args(rest, argparse.Namespace(overrides=overrides))
    if name not in WITH_CONFIG:
        COMMANDS[arguments.command].run(arguments)
        return
    config = load_config(arguments.config, overrides)
    if name in ON_RANKS and ranks.is_follower():
        ranks.follow()
    else:
        COMMANDS[name].run(ranks.fit_to_launcher(config) if name in ON_RANKS else config, arguments)


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = argparse.ArgumentParser(prog="tandem", description="Train language models with GRPO.", epilog=OVERRIDES)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.epilog = OVERRIDES if name in WITH_OVERRIDES else None
        if name in WITH_CONFIG:
            command.add_argument("config", metavar="CONFIG", help="a TOML or YAML file")
        module.add_arguments(command)
    return parser, commands.choices


def _take_overrides(argv: Sequence[str], command: argparse.ArgumentParser) -> tuple[list[str], dict[str, object]]:
    """Every flag that is not one of the command's own names a config key."""
    own = command._option_string_actions
    words = iter(argv)
    rest = []
    overrides = {}
    for word in words:
        flag, equals, text = word.partition("=")
        if not flag.startswith("--") or (flag in own and own[flag].nargs is not None):
            rest.append(word)
            continue
        value = text if equals else next(words, None)
        if value is None or (not equals and flag not in own and value.startswith("--")):
            raise InputError(f"{flag} needs a value, as in `--run.steps 40` or `--data.shuffle false`.")
        if flag in own:  # joined, so that the value may itself start with a dash
            rest.append(f"{flag}={value}")
        else:
            key = flag.removeprefix("--").replace("-", "_")
            overrides[key] = parse_value(key, value)
    return rest, overrides


class _Notices(logging.Handler):
    """Prints Tandem's warnings as notes on stderr."""

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the live display replaces sys.stderr to keep its bar last.
        print(f"note: {printable(record.getMessage())}", file=sys.stderr)
