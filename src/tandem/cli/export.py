"""Write any step of a finished, running or killed run as a model folder, or as an adapter."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tandem.run.export import export_checkpoint
from tandem.system.terminal import printable


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `tandem export`."""
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run folder; the run may still be going")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--step", type=int, metavar="N", help="any step; default: the newest intact checkpoint")
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="float32", help="default: float32")
    parser.add_argument("--adapter", action="store_true", help="write only the adapters of a LoRA run, unmerged")


def run(arguments: Namespace) -> None:
    """Write the folder, and say which step it holds."""
    run_dir = Path(arguments.run_dir).expanduser().resolve()
    out = Path(arguments.out).expanduser().resolve()
    step = export_checkpoint(run_dir, out, arguments.step, arguments.dtype, as_adapter=arguments.adapter)
    print(printable(f"The {'adapter' if arguments.adapter else 'model'} of step {step} is in {out}"))
