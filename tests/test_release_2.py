"""A store that version 2.0 made, with all that its format gained, still opens whole."""

import shutil
from unittest.mock import patch

import h5py
import numpy as np
import pytest

from diskreplay import Field, ReplayBuffer
from tests.helpers import ROOT, python_blocks

pytestmark = pytest.mark.filterwarnings("error")
FIELDS = {"tokens": Field("int16", (None,), compress=True)}
# These depend on the random names that the stores took.
VERSION = "a86adc124ba866ad"
ORIGIN = "df90d30e39d2-000000000000-e0479e79"


def steps(start, stop):
    """Episodes of five rows, under the first names of the fields."""
    x = np.arange(start, stop)
    obs, next_obs = ({"x": own * 1.0, "say": [f"at {n}" for n in own]} for own in (x, x + 1))
    return {
        "obs": obs,
        "next_obs": next_obs,
        "state": x * 2,
        "next": {"state": x * 2 + 2},
        "reward": x * 0.5,
        "done": x % 5 == 4,
        "tokens": [np.full(n % 3 * 40, n) for n in x],
        "junk": [f"junk {n}" for n in x],
    }


def later_steps(start, stop):
    rows = steps(start, stop)
    rows["score"], _ = rows.pop("reward"), rows.pop("junk")
    return rows


def make(path):
    """How version 2.0 made tests/stores/store-2.0. It is never made again."""
    with ReplayBuffer(fields=FIELDS) as source, ReplayBuffer(path, 30, fields=FIELDS) as buffer:
        buffer.extend(steps(0, 10))
        buffer.checkpoint("early")
        buffer.add_field("undone", Field("int8", ()))
        buffer.restore("early")  # Keeps a `before-` checkpoint.
        source.extend(steps(10, 20))
        buffer.extend(source.where(rows=[0, 1, 2, 3, 4, 6, 7, 8]))  # The second lacks both ends.
    with patch("diskreplay.storage.logwriter.SLACK", 0), ReplayBuffer(path) as buffer:
        buffer.write([6], tokens=[np.arange(3)])  # Compacts the log.
    with ReplayBuffer(path) as buffer:
        buffer.write([7], {"obs/say": "before", "next_obs/say": "after"})
        buffer.add_field("note", Field("str"), fill="none")
        buffer.remove_field("note")
        buffer.add_field("note", Field("json"), fill={"new": True})  # The files call it note#1.
        buffer.add_field("points", Field("float32", (None, 2)), fill=np.ones((1, 2)))
        buffer.add_field("obs/code", Field("int8", ()), fill=-1)
        buffer.write([8], {"note": [[1, "é"]], "points": [np.zeros((3, 2))], "obs/code": 5})
        buffer.rename_field("reward", "score")
        buffer.remove_field("junk")
        buffer.extend(later_steps(20, 23))
        buffer.end_episode()
        buffer.extend(later_steps(25, 27))
    with ReplayBuffer(path) as buffer:
        buffer.extend(later_steps(30, 36))  # Does not go on from the open episode.
        buffer.extend(later_steps(40, 44), stream=1)
        buffer.pop()
        buffer.label([5, 10, 23], task="stack", gone=True)
        buffer.remove_label("task", [10])
        buffer.remove_label("gone")
        buffer.drop_episodes([5, 23])
        buffer.undrop_episodes([5])
        buffer.prioritized().update([9], [2.0])
    ReplayBuffer(path).close()  # Pauses the open episodes.


def expected_rows():
    """By id, under flat names. The rows from 23 to 27 are dropped."""
    xs = [*range(15), 16, 17, 18, 20, 21, 22, 25, 26, *range(30, 36), 40, 41, 42]
    rows = {}
    for id, x in list(enumerate(xs))[3:]:
        rows[id] = {
            "obs/x": x,
            "obs/say": f"at {x}",
            "obs/code": -1,
            "state": 2 * x,
            "next_obs/x": x + 1,
            "next_obs/say": f"at {x + 1}",
            "next_obs/code": -1,
            "next/state": 2 * x + 2,
            "score": x / 2,
            "done": x % 5 == 4,
            "tokens": [x] * (x % 3 * 40),
            "note": {"new": True},
            "points": [[1, 1]],
        }
    rows[6]["tokens"] = [0, 1, 2]
    rows[7] |= {"obs/say": "before", "next_obs/say": "after", "next_obs/code": 5}
    rows[8] |= {"note": [1, "é"], "points": [[0, 0]] * 3, "obs/code": 5}
    return rows


def plain(row):
    return {name: own.tolist() if hasattr(own, "tolist") else own for name, own in row.items()}


def check(buffer):
    buffer.verify()
    rows = buffer.to_pandas().set_index("id").drop(columns=["episode", "step"]).to_dict("index")
    kept = {id: row for id, row in expected_rows().items() if not 23 <= id <= 27}
    assert {id: plain(row) for id, row in rows.items()} == kept
    table = buffer.episode_table()
    columns = (table[name].tolist() for name in ("id", "length", "ending", "complete", "task"))
    assert list(zip(*columns, strict=True)) == [
        (3, 2, "terminated", False, ""),
        (5, 5, "terminated", True, "stack"),
        (10, 5, "terminated", True, ""),
        (15, 3, "interrupted", False, ""),
        (18, 3, "cut", True, ""),
        (21, 2, "interrupted", False, ""),
        (28, 1, "open", False, ""),
        (29, 3, "open", False, ""),
    ]
    assert table["return"][1] == 17.5 and "gone" not in table
    assert (buffer.version, table["origin"][2]) == (VERSION, ORIGIN)
    drawn = np.bincount(buffer.prioritized(alpha=1).sample(25_000).ids)
    assert drawn[[8, 9]] == pytest.approx([1000, 2000], rel=0.15)


@pytest.fixture
def path(tmp_path):
    return shutil.copytree(ROOT / "tests" / "stores" / "store-2.0", tmp_path / "store")


def test_it_opens_whole_and_is_pushed(path, tmp_path):
    with ReplayBuffer(path, mode="r", output="numpy") as reader:
        check(reader)
        reader.push(tmp_path / "copy")
    for folder in (path, tmp_path / "copy"):
        with ReplayBuffer(folder, output="numpy") as buffer:
            check(buffer)


def test_it_goes_on_and_goes_back(path):
    with ReplayBuffer(path, output="numpy") as buffer:
        early, kept = buffer.checkpoints()
        with ReplayBuffer(path, mode="r", checkpoint=kept) as past:
            assert kept == f"before-{past.version}" and "undone" in past.schema
        buffer.checkpoint("as it was")
        buffer.extend(later_steps(43, 45), stream=1)
        buffer.undrop_episodes([23])
        assert buffer.episode_table()["length"][-3:].tolist() == [5, 1, 5]
        buffer.restore(early)
        assert buffer[:]["junk"] == steps(0, 10)["junk"]
        assert buffer[:]["reward"].tolist() == steps(0, 10)["reward"].tolist()
        buffer.restore("as it was")
        check(buffer)


def test_the_format_page_reads_it(path):
    exec("\n".join(python_blocks("docs/format.md")), page := {})
    rows = page["read_revised_rows"](path)
    assert {id: plain(row) for id, row in rows.items()} == expected_rows()
    with h5py.File(path / "chunk-00000001.h5", "r") as file:
        assert file["rows"][0]["next/state"].tolist() == file["rows"][1]["state"].tolist()
