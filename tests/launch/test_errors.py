"""An error keeps its type on the way from another process."""

import json

import pytest

from tandem.errors import Diverged, InputError, NotFinite, OutOfMemory, TandemError
from tandem.ranks.failures import pack_error, unpack_error
from tandem.system.storage import CannotWrite


class UsersOwn(InputError):
    pass


@pytest.mark.parametrize(
    ("sent", "received"),
    [
        *((kind, kind) for kind in (Diverged, NotFinite, OutOfMemory, InputError, CannotWrite, TandemError)),
        (UsersOwn, InputError),
        (KeyError, TandemError),
    ],
)
def test_the_type_arrives_whatever_the_message_says(sent, received):
    error = unpack_error(json.loads(json.dumps(pack_error(sent("training has diverged")))), before="Rank 1: ")
    assert type(error) is received
    assert str(error).startswith("Rank 1: ") and "training has diverged" in str(error)
