import json
from typing import NamedTuple

import pytest

from diskreplay.cli import main
from tests.inspection.stores import with_episodes


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


@pytest.fixture
def run(capsys):
    """Runs the command, and requires the given exit status."""

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.status == status, outcome
        return outcome

    return run


@pytest.fixture
def store(tmp_path):
    """Ids 3 to 29, in episodes that start at 0, 5, 17 and 20."""
    return with_episodes(tmp_path / "store", [5, 12, 3, 10], capacity=27)
