import pytest

from tandem.model import head
from tests.ranks.pool import LOOPBACK_INTERFACE, SMALL_CHUNKS, Pool
from tests.support import save_tiny_model

# Widths that no degree divides, and heads that 2 and 4 do.
UNEVEN = {"intermediate_size": 71, "vocab_size": 59, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8}


@pytest.fixture(scope="session")
def followers():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture
def ranks(followers, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK_INTERFACE)
    for name, value in SMALL_CHUNKS.items():
        monkeypatch.setattr(head, name, value)
    return followers.ranks


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    """A model's folder. Qwen3 has norms inside its attention, which see only one rank's heads."""
    options = {"tie_word_embeddings": True, "attention_bias": True}
    return save_tiny_model(tmp_path_factory.mktemp("tied"), "qwen3", **UNEVEN, **options)
