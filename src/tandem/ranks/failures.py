"""Turns an error into JSON and back, so that it keeps its type on the way from another process."""

from typing import Any

from tandem import errors
from tandem.errors import TandemError
from tandem.system.storage import CannotWrite

KINDS: dict[str, type[TandemError]] = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), CannotWrite)
    if isinstance(kind, type) and issubclass(kind, TandemError)
}


def pack_error(error: BaseException) -> dict[str, Any]:
    """Describe an error by the nearest of Tandem's own types, and its message."""
    kind = next((kind.__name__ for kind in type(error).__mro__ if kind in KINDS.values()), None)
    message = str(error) if kind else f"{type(error).__name__}: {error}"
    return {"kind": kind, "error": message[:50_000]}


def unpack_error(packed: dict[str, Any], before: str = "", after: str = "") -> TandemError:
    """Make the error again, with some text around its message. One of an unknown type becomes a `TandemError`."""
    return KINDS.get(str(packed.get("kind")), TandemError)(f"{before}{packed['error']}{after}")
