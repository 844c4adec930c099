"""Which keywords a reward function takes."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Signature:
    """The keywords that a function takes, as plain data, so that a worker can send it."""

    names: tuple[str, ...] = ()
    required: tuple[str, ...] = ()
    takes_any: bool = True
    bound: tuple[str, ...] = ()  # set by a partial; a column of the same name must not replace them
    import_path: tuple[str, ...] = ()  # `sys.path` where the function was loaded

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        """Read a function's signature. One that cannot be read takes anything."""
        parameters = _parameters(function)
        if parameters is None:
            return cls()
        named = [parameter for parameter in parameters if parameter.kind not in VARIADIC]
        return cls(
            names=tuple(parameter.name for parameter in named),
            required=tuple(parameter.name for parameter in named if parameter.default is parameter.empty),
            takes_any=any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters),
            bound=tuple(function.keywords) if isinstance(function, partial) else (),
            import_path=tuple(sys.path),
        )

    def takes(self, name: str) -> bool:
        """Whether the trainer should pass this keyword."""
        return (self.takes_any or name in self.names) and name not in self.bound


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """List a function's parameters. For a decorator that just passes everything on, list those of the one inside."""
    parameters = None
    for follow_wrapped in (False, True):
        try:
            parameters = list(inspect.signature(function, follow_wrapped=follow_wrapped).parameters.values())
        except (TypeError, ValueError):
            continue
        if any(parameter.kind not in VARIADIC for parameter in parameters):
            break
    return parameters
