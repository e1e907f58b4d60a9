import socket
from contextlib import ExitStack

import numpy as np
import pytest
import requests

from diskreplay.viewer.server import serving
from tests.helpers import PATIENCE
from tests.inspection.stores import writer
from tests.storage.stores import wait_until


class Client:
    """Asks a running viewer as its page does."""

    def __init__(self, address):
        self.address = address

    def __call__(self, name, status=200, at=None, **arguments):
        url, where = f"{self.address}api/{name}", {"checkpoint": at}
        response = requests.post(url, params=where, json=arguments, timeout=PATIENCE)
        assert response.status_code == status, response.text
        return response.json()

    def query(self, **changes):
        query = {"show": "all", "where": [], "sort": "id", "descending": False}
        return query | {"plot": "length", "start": 0} | changes

    def listed(self, **changes):
        """The target of an edit of all that the page lists."""
        page = self("episodes", query=(query := self.query(**changes)))
        return {"query": query, "digest": page["digest"], "history": page["history"]}

    def check(self):
        self("check")
        wait_until(lambda: self("state")["check"]["status"] != "running")

    def ids(self, **changes):
        return [row["id"] for row in self("episodes", query=self.query(**changes))["rows"]]


@pytest.fixture
def serve():
    """Starts a viewer of a store, which by default may edit it."""
    with ExitStack() as stack:

        def serve(path, refusal=""):
            listener = socket.create_server(("127.0.0.1", 0))
            return Client(stack.enter_context(serving(path, refusal, listener)))

        yield serve


def take(number, length):
    """A frame's red is 50 times its take, plus 40; its green, and `state[0]`, are its step."""
    steps = np.arange(length)
    frames = np.zeros((length, 24, 32, 3), np.uint8)
    frames[..., 0], frames[..., 1] = 40 + 50 * number, steps[:, None, None]
    frames[:, 0, ::2, 2] = 200
    return {
        "obs": {
            "front": frames,
            "wrist": frames[..., ::-1],
            "state": steps[:, None] + np.arange(12.0),
        },
        "instruction": [f"take {number}, step {step}" for step in steps],
        "reward": np.full(length, [1.0, -1.0, 3.0, 0.5][number]),
        "terminated": steps == length - 1,
    }


@pytest.fixture
def robot(tmp_path):
    """Episodes 0, 20, 50 and 60, with returns 20, -30, 30 and 20. Rows 27 to 29 have a NaN."""
    with writer(tmp_path / "robot") as buffer:
        for number, length in enumerate([20, 30, 10, 40]):
            rows = take(number, length)
            if number == 1:
                rows["obs"]["state"][7:10, 10] = np.nan
            buffer.label(buffer.extend(rows)[0], task=["pick", "place"][number % 2])
        buffer.attrs["fps"] = 40
        buffer.attrs["names"] = {
            "obs/state": [f"{part}_{n}" for part in ("arm", "hand") for n in range(6)]
        }
    return tmp_path / "robot"
