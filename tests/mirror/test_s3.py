"""What only a real server shows: its refusals, and connections that break."""

import os
import select
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import fsspec
import pytest

from tests.mirror.stores import held, held_at, opened, rows


class Relay(socketserver.BaseRequestHandler):
    """Passes bytes to the S3 server and back. Past the `budget` for uploads, it hangs up."""

    def handle(self):
        relay, client = self.server, self.request
        with suppress(ConnectionError), socket.create_connection(relay.s3) as server:
            while True:
                sender = select.select([client, server], [], [])[0][0]
                data = sender.recv(1 << 16)
                relay.budget -= len(data) if sender is client else 0
                if not data or relay.budget < 0:
                    return
                (server if sender is client else client).sendall(data)


@pytest.fixture
def relay(s3, monkeypatch):
    endpoint = urlsplit(os.environ["AWS_ENDPOINT_URL"])
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.s3, relay.budget = (endpoint.hostname, endpoint.port), float("inf")
        relay.daemon_threads = True
        for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{relay.server_address[1]}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # The clients' own retries take a minute.
        monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
        threading.Thread(target=relay.serve_forever, args=(0.01,)).start()
        yield relay
        relay.shutdown()


def test_a_connection_that_is_cut_during_a_push_leaves_the_old_copy(tmp_path, s3, relay):
    with opened(tmp_path / "store", mirror=s3) as buffer:
        buffer.extend(rows(0, 10))
        buffer.checkpoint()
        old = held(buffer)
        buffer.extend(rows(10, 300))
        relay.budget = 200_000
        with pytest.raises(OSError, match=s3):
            buffer.checkpoint()
        with pytest.raises(OSError, match=s3):
            opened(tmp_path / "next", mirror=s3)
        assert not (tmp_path / "next").exists()
        relay.budget = float("inf")
        assert held_at(s3) == old
        new = held(buffer)
    assert held_at(s3) == new


def test_a_wrong_key_is_refused_on_opening_and_not_shown(tmp_path, s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(PermissionError, match=s3) as refusal:
        opened(tmp_path / "store", mirror=s3)
    assert "mistyped" not in str(refusal.value)
    assert not list(tmp_path.iterdir())


def test_a_store_that_another_tool_uploaded_is_pulled(tmp_path, s3):
    with opened(tmp_path / "store") as buffer:
        buffer.extend(rows(0, 10))
        buffer.label([3], task="stack")
        buffer.checkpoint()
        expected = held(buffer)
    fsspec.filesystem("s3", skip_instance_cache=True).put(str(buffer.path), s3, recursive=True)
    assert held_at(s3) == expected
