import pytest
import torch

from diskreplay.loader.devices import Transfer
from tests.devices.counting import StandIn
from tests.loader.conftest import buffer, varied  # noqa: F401

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        yield "cuda"
        return
    send = Transfer._send

    def send_to_stand_in(self, fetch):  # A mode holds for one thread.
        with StandIn():
            return send(self, fetch)

    monkeypatch.setattr(Transfer, "_send", send_to_stand_in)
    with StandIn():
        yield "meta"
