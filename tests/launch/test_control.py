"""The handshake that keeps those without the token off the control sockets."""

import json
import socket
from contextlib import closing

import pytest

from tandem.errors import InputError
from tandem.launch import control
from tandem.launch.control import ControlListener, ControlSocket, connect
from tandem.system.network import LOOPBACK

SECRET = "open-sesame"


@pytest.fixture
def listener(monkeypatch):
    monkeypatch.setenv("TANDEM_TOKEN", SECRET)
    with closing(ControlListener(LOOPBACK, 0, None)) as listening:
        yield listening


def gets_in(listener, secret=None):
    with closing(connect(LOOPBACK, listener.port, secret)) as ours:
        ours.send(node=2)
        theirs, greeting = listener.arrivals.get(timeout=60)
        theirs.close()
    return greeting == {"node": 2} and ours.secret == theirs.secret


def test_the_right_secret_gets_in_without_being_sent(listener, monkeypatch):
    sent = []
    send = ControlSocket.send
    monkeypatch.setattr(ControlSocket, "send", lambda self, **message: (sent.append(message), send(self, **message)))
    assert gets_in(listener)
    assert len(sent) == 5
    assert SECRET not in json.dumps(sent)

    with closing(ControlSocket(socket.create_connection((LOOPBACK, listener.port)))) as second:
        second.receive()
        second.send(**sent[1])  # a proof is good for one connection only
        assert second.receive() == {"proof": None}
    assert listener.arrivals.empty()


def test_another_secret_is_refused(listener):
    with pytest.raises(InputError, match="another token"):
        gets_in(listener, "open-sesame!")
    assert listener.arrivals.empty()
    assert listener.last_refused == LOOPBACK


def test_without_a_token_the_secret_is_in_a_file_that_no_other_user_can_read(monkeypatch, tmp_path):
    monkeypatch.delenv("TANDEM_TOKEN", raising=False)
    with closing(ControlListener(LOOPBACK, 0, str(tmp_path / "marker"))) as listener:
        monkeypatch.setattr(control, "own_secret", lambda: "that of another process")
        (file,) = tmp_path.iterdir()
        assert gets_in(listener)
        file.chmod(0o644)
        with pytest.raises(InputError, match="TANDEM_TOKEN"):
            gets_in(listener)
    assert not file.exists()


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1", b'{"node": 1}', b'{"proof": "\\u00e9"}', b"[" * 10**5, b"\xff"])
def test_junk_is_dropped_and_a_silent_caller_holds_nobody_up(listener, junk):
    with (
        socket.create_connection((LOOPBACK, listener.port)),
        socket.create_connection((LOOPBACK, listener.port)) as raw,
    ):
        raw.sendall(junk + b"\n")
        while raw.recv(1000):
            pass
        assert listener.arrivals.empty()
        assert gets_in(listener)


def test_a_node_does_not_obey_a_head_that_lacks_the_secret(listener, monkeypatch):
    is_proof = control._is_proof
    monkeypatch.setattr(control, "_is_proof", lambda *parts: "caller" in parts or is_proof(*parts))  # it admits anyone
    with pytest.raises(InputError, match="another token"):
        connect(LOOPBACK, listener.port, "another")
