"""Finds mistakes in the generator's settings, before PyTorch or any weights load."""

import subprocess
from urllib.parse import urlsplit

from tandem.config.schema import Config
from tandem.errors import InputError
from tandem.servers.clients.commands import filters_in_use, interpreter
from tandem.system.network import TOKEN_VARIABLE, given_token, is_loopback
from tandem.system.redaction import redact_urls

FIND_PACKAGE = "import importlib.util, sys; sys.exit(importlib.util.find_spec(sys.argv[1]) is None)"


def check_generator(config: Config) -> None:
    """Check the generator's settings and URLs, and that an engine which Tandem must start is installed."""
    check_settings(config)
    urls = config.generator.urls
    for url in urls:
        _check_url(url)
    if len({url.rstrip("/") for url in urls}) < len(urls):
        raise InputError("generator.urls names a server twice. Name each one once.")
    if not urls:
        check_engine_installed(config)


def check_settings(config: Config) -> None:
    """Refuse settings that the chosen engine cannot follow."""
    generator = config.generator
    rollout = config.rollout
    if generator.args and not generator.spec.takes_args:
        raise InputError("generator.args is for vLLM and SGLang. Remove it, or set generator.engine.")
    if generator.weight_sync == "http" and not generator.spec.takes_uploads:
        raise InputError('generator.weight_sync: only the built-in engine takes "http". Use "disk" or "broadcast".')
    if rollout.repetition_penalty != 1 and not generator.spec.reports_before_penalty:
        raise InputError(
            "rollout.repetition_penalty: SGLang reports log-probabilities after the penalty, and training needs them "
            "without it. Remove it, or choose another engine."
        )
    least, most = generator.spec.temperatures
    for section, temperature in (("rollout", rollout.temperature), ("eval", config.eval.temperature)):
        if temperature and not least <= temperature <= most:
            raise InputError(
                f"{section}.temperature: {generator.engine} follows only those from {least:g} to {most:g}, not "
                f"{temperature:g}. Change it, or choose another engine."
            )
    if rollout.temperature != 1 and filters_in_use(rollout) and not generator.spec.tempers_before_truncating:
        key = filters_in_use(rollout)[0]
        raise InputError(
            f"rollout.{key}: vLLM reports log-probabilities either before the temperature, or after this setting, "
            f"and training needs them in between. Remove rollout.{key}, set rollout.temperature = 1, or choose "
            "another engine."
        )


def check_engine_installed(config: Config) -> None:
    """Raise InputError unless the servers' interpreter has the engine. It is looked for, not imported."""
    spec = config.generator.spec
    python = interpreter(config)
    if spec.native and config.generator.python is None:
        return
    try:
        missing = subprocess.run([python, "-P", "-c", FIND_PACKAGE, spec.package], capture_output=True).returncode
    except OSError as error:
        raise InputError(
            f"generator.python: cannot run {python}: {error.strerror}. Name an interpreter, such as env/bin/python."
        ) from None
    if missing:
        advice = f"{spec.package}=={spec.tested_version} is the supported version. " if spec.tested_version else ""
        raise InputError(
            f"generator.engine: {python} (which must be Python 3.11 or newer) has no package {spec.package}. {advice}"
            "Install it in an environment of its own and set generator.python, or attach with generator.urls."
        )


def _check_url(url: str) -> None:
    if "@" in url:  # not quoted, as it may hold a password
        raise InputError(f"generator.urls: a URL must hold no credentials. Put the token in {TOKEN_VARIABLE}.")
    try:
        parts = urlsplit(url)
        sound = parts.scheme in ("http", "https") and parts.port != 0 and not (parts.query or parts.fragment)
        host = parts.hostname if sound and url.isprintable() and " " not in url else None
    except ValueError:
        host = None
    if not host:
        raise InputError(
            f"generator.urls: {redact_urls(url)!r} is not a server's URL. Write it like http://127.0.0.1:8000, with no "
            "query."
        )
    if parts.path.rstrip("/").endswith("/v1"):
        raise InputError(f"generator.urls: {url} ends in /v1. Name the server itself, without that.")
    if not given_token() and not is_loopback(host):
        raise InputError(
            f"generator.urls: {url} is not on loopback, so it needs a token. Set {TOKEN_VARIABLE} to the server's."
        )
