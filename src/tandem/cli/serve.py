"""Run the config's engine as a server, for trainers to attach to with generator.urls."""

import logging
import signal
import socket
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from tandem.config.adapters import base_of
from tandem.config.locations import check_model
from tandem.config.schema import Config
from tandem.errors import InputError, TandemError
from tandem.launch import layouts
from tandem.launch.devices import visible_devices
from tandem.servers.checks import check_engine_installed, check_settings
from tandem.servers.clients.commands import engine_command
from tandem.servers.process import ServerProcess
from tandem.system import network
from tandem.system.heavy_imports import heavy_imports
from tandem.types import DeviceAssignment

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    """Add the flags of `tandem serve`."""
    parser.add_argument(
        "--port", required=True, type=int, metavar="N", help="the port to listen on; 0 takes a free one"
    )
    parser.add_argument(
        "--host", default=network.LOOPBACK, help=f"an address other than loopback needs {network.TOKEN_VARIABLE}"
    )


def run(config: Config, arguments: Namespace) -> None:
    """Serve until a signal comes."""
    host = arguments.host
    token = network.given_token()
    if not token and not network.is_loopback(host):
        raise InputError(
            f"--host {host} is not loopback, so the server needs a token. Set {network.TOKEN_VARIABLE} to the same "
            "secret here and for the trainer, such as the output of `openssl rand -hex 32`."
        )
    if network.is_loopback(host) and not network.is_loopback_address(host):
        logger.warning(f"--host {host} resolves to loopback here, so no other machine can connect. Pass an IP address.")
    check_settings(config)
    check_model("model.name", config.model.name, config.model.revision)
    layouts.check_generator(config, len(visible_devices()))
    if not config.generator.spec.native:
        check_engine_installed(config)
    assignment = DeviceAssignment(visible_devices()[: config.generator.parallel.tensor], config.run.threads)
    try:
        listener = network.listen(host, arguments.port)
    except (OSError, OverflowError) as error:
        raise InputError(f"--port: cannot listen on {host}, port {arguments.port}: {error}. Choose another.") from None
    if signal.getsignal(signal.SIGTERM) != signal.SIG_IGN:  # whoever ignores it for us will end us later
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    port = listener.getsockname()[1]
    print(f"Listening on {network.url_of(host, port)}", flush=True)
    if config.generator.spec.native:
        _serve_builtin(config, assignment, listener, token)
    else:
        listener.close()
        if config.lora:
            from tandem.servers.weights.adapters import as_served  # it imports PyTorch

            config = as_served(config)
        with (
            _as_whole_model(config) as whole,
            closing(ServerProcess(engine_command(whole, assignment, host, port), token, log=None)) as process,
        ):
            process.wait()
        raise TandemError(f"The {config.generator.engine} server has ended. Its output is above.")


@contextmanager
def _as_whole_model(config: Config) -> Iterator[Config]:
    """Where the model is an adapter, or in FP8 or MXFP4, name a plain copy in its place for vLLM or SGLang."""
    from tandem.model import loading
    from tandem.trainer.export import save_model

    if not (base_of(config.model) or loading.is_quantized_checkpoint(config.model)):
        yield config
        return
    with tempfile.TemporaryDirectory() as folder:
        save_model(loading.load_model(config.model), loading.load_tokenizer(config.model), Path(folder))
        yield config.with_model(name=folder, revision="main")


def _serve_builtin(config: Config, assignment: DeviceAssignment, listener: socket.socket, token: str | None) -> None:
    from tandem.launch.ranks import Ranks
    from tandem.servers.serve.app import App

    app = App()
    ranks = Ranks(config.generator.parallel.tensor, assignment, config.cluster.rank_timeout)
    with app.listening(listener, token), ranks:
        ranks.start()
        with heavy_imports():
            from tandem.servers.serve.worker import ServerWorker
            from tandem.system.threads import threads

        with threads(assignment.threads):
            app.worker = ServerWorker(config)
            print("Ready.", flush=True)
            app.worker.run()
