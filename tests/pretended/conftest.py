import pytest

from tests.pretended.device import obstacle


@pytest.fixture(autouse=True)
def _can_pretend():
    if reason := obstacle():
        pytest.skip(reason)
