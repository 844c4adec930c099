"""Signs the pickles that ranks send each other. Gloo and NCCL accept any connection, and a pickle can run code."""

import hmac
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed import distributed_c10d

from tandem.errors import TandemError

SIGNATURE_BYTES = 32


@contextmanager
def signed_pickles(key: bytes) -> Iterator[None]:
    """Within the block, every object collective signs what it sends, and unpickles only what has this key's signature.

    It replaces PyTorch's own pickler, so that it also covers the collectives inside PyTorch, such as a checkpoint's.
    """

    class Pickler:
        def __init__(self, file: io.BytesIO) -> None:
            self._file = file

        def dump(self, value: Any) -> None:
            data = pickle.dumps(value)
            self._file.writelines([hmac.digest(key, data, "sha256"), data])

    class Unpickler:
        def __init__(self, file: io.BytesIO) -> None:
            self._signature = file.read(SIGNATURE_BYTES)
            self._data = file.read()

        def load(self) -> Any:
            if not hmac.compare_digest(self._signature, hmac.digest(key, self._data, "sha256")):
                raise TandemError(
                    "A message between the ranks was not signed by one of them, so a stranger may have connected. "
                    "Keep the machines on a private network."
                )
            return pickle.loads(self._data)

    hooks: Any = distributed_c10d
    usual = hooks._pickler, hooks._unpickler
    hooks._pickler, hooks._unpickler = Pickler, Unpickler
    try:
        yield
    finally:
        hooks._pickler, hooks._unpickler = usual
