"""Every order of kills and retries, which a real cluster would only meet by chance."""

import random

import pytest

from diskreplay import ReplayBuffer, SchemaError
from diskreplay.ray import ledger as ledgers
from diskreplay.ray.ledger import Call, Ledger


@pytest.mark.parametrize("seed", range(5))
def test_retries_of_several_callers_add_each_row_once(tmp_path, seed):
    rng, numbers, acknowledged = random.Random(seed), dict.fromkeys("abc", 0), {}
    with ReplayBuffer(tmp_path, output="numpy") as buffer:
        ledger = Ledger(buffer)

        def attempt(caller, fate):
            values = [1000 * ord(caller) + numbers[caller]] * (1 + numbers[caller] % 3)

            def write():
                if fate != "killed before":
                    buffer.extend(x=[0.5] if fate == "refused" else values)

            ids = ledger.once(Call(caller, numbers[caller]), write)
            if fate in ("answered", "refused"):
                acknowledged.update(zip(ids, values, strict=True))
                numbers[caller] += 1

        attempt("a", "answered")
        for _ in range(200):
            fate = rng.choice(
                ["answered", "refused", "reply lost", "killed before", "killed after"]
            )
            try:
                attempt(rng.choice("abc"), fate)
            except SchemaError:
                assert fate == "refused"
            if fate.startswith("killed"):
                ledger = Ledger(buffer)  # All that a kill leaves is what the store holds.
        for caller in numbers:
            attempt(caller, "answered")
        assert dict(enumerate(buffer[:]["x"].tolist())) == acknowledged


def test_only_the_most_recent_callers_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(ledgers, "MAX_CALLERS", 3)
    with ReplayBuffer(tmp_path) as buffer:
        ledger = Ledger(buffer)
        for number, caller in enumerate("abcadef"):
            ledger.once(Call(caller, number), lambda: buffer.add(x=0))
        assert list(buffer.attrs["diskreplay.ray"]["landed"]) == ["a", "d", "e"]
