"""The handshake that keeps those without the token off the control sockets."""

import json
import queue
import socket
from contextlib import closing

import pytest

from tandem.launch import control
from tandem.launch.control import ControlListener, ControlSocket, WrongSecret, connect
from tandem.system.network import LOOPBACK

SECRET = "open-sesame"


@pytest.fixture
def listening():
    admitted = queue.SimpleQueue()
    with closing(ControlListener(LOOPBACK, SECRET, lambda *arrival: admitted.put(arrival))) as listener:
        yield listener, admitted


def test_the_right_secret_gets_in_without_being_sent(listening, monkeypatch):
    listener, admitted = listening
    sent = []
    send = ControlSocket.send
    monkeypatch.setattr(ControlSocket, "send", lambda self, **message: (sent.append(message), send(self, **message)))
    with closing(connect(LOOPBACK, listener.port, SECRET, node=2)):
        theirs, greeting = admitted.get(timeout=60)
        theirs.close()
    assert greeting == {"node": 2}
    assert len(sent) == 4
    assert SECRET not in json.dumps(sent)

    with closing(ControlSocket(socket.create_connection((LOOPBACK, listener.port)))) as second:
        second.receive()
        second.send(**sent[1])  # a proof is good for one connection only
        assert second.receive() == {"proof": None}
    assert admitted.empty()


@pytest.mark.parametrize("secret", ["", "open-sesame!"])
def test_another_secret_is_refused(listening, secret):
    listener, admitted = listening
    with pytest.raises(WrongSecret):
        connect(LOOPBACK, listener.port, secret, node=2)
    assert admitted.empty()
    assert listener.last_refused == LOOPBACK


@pytest.mark.parametrize("junk", [b"GET / HTTP/1.1", b'{"node": 1}', b'{"proof": "\\u00e9"}', b"[" * 10**5, b"\xff"])
def test_junk_is_dropped_and_a_silent_caller_holds_nobody_up(listening, junk):
    listener, admitted = listening
    with (
        socket.create_connection((LOOPBACK, listener.port)),
        socket.create_connection((LOOPBACK, listener.port)) as raw,
    ):
        raw.sendall(junk + b"\n")
        while raw.recv(1000):
            pass
        assert admitted.empty()
        with closing(connect(LOOPBACK, listener.port, SECRET, node=1)):
            admitted.get(timeout=60)[0].close()


def test_a_node_does_not_obey_a_head_that_lacks_the_secret(monkeypatch):
    is_proof = control._is_proof
    monkeypatch.setattr(control, "_is_proof", lambda *parts: "caller" in parts or is_proof(*parts))  # it admits anyone
    with closing(ControlListener(LOOPBACK, "another", lambda *_: None)) as listener, pytest.raises(WrongSecret):
        connect(LOOPBACK, listener.port, SECRET, node=1)
