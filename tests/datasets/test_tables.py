"""Parquet, CSV and JSON Lines, written and read by the libraries that people use."""

import gzip
import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

from diskreplay import ReplayBuffer, export_dataset, import_dataset
from diskreplay.errors import DatasetError
from tests.datasets.sources import Imported, flags
from tests.helpers import shared

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
pd = pytest.importorskip("pandas")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CLEAN = """episode,obs_0,obs_1,action,reward,done
0,0.5,-1,1,0,False
0,1.5,-2,0,0.25,True
1,2.5,-3,1,1,False
"""
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def in_one_cell(form, delimiter=","):
    rows = [line.split(",") for line in CLEAN.splitlines()[1:]]
    cells = [["episode", "obs", "action", "reward", "done"]]
    cells += [[row[0], f'"{form.format(*row[1:3])}"', *row[3:]] for row in rows]
    return "\n".join(map(delimiter.join, cells))


SAVED = {
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": EUROPEAN,
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "upper case": CLEAN.upper(),
    "spaces": CLEAN.replace(",", ", ").replace("obs_", "Obs "),
    "title": "Run 5, Monday\n\nseed: 3\n" + CLEAN,
    "Excel's title": "sep=;\r\nPrüfung 5;;;;;\r\n;;;;;\r\n".encode("cp1252") + EUROPEAN.encode(),
    "empty rows": CLEAN.replace("True\n", "True\n\n,,,,,\n  \n") + "\n\n",
    "joined files": CLEAN.replace("True\n", f"True\n{CLEAN.splitlines()[0]}\n"),
    "German flags": EUROPEAN.replace("False", "FALSCH").replace("True", "WAHR"),
    "quoted decimal commas": '"' + EUROPEAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "a comma after each row": CLEAN.replace("e\n", "e,\n").replace("done,", "done"),
    "next.reward": CLEAN.replace("reward,done", "next.reward,next.done"),
    "savetxt": "# " + CLEAN,
    "index": "\n".join(f"{n - 1 if n else ''},{line}" for n, line in enumerate(CLEAN.splitlines())),
    "list": in_one_cell("[{}, {}]"),
    "list among semicolons": in_one_cell("[{},{}]", ";"),
    "tuple": in_one_cell("({}, {})"),
    "NumPy's str": in_one_cell("[ {}\n {}. ]"),
    "NumPy's repr": in_one_cell("array([{}, {}], dtype=float32)"),
    "NumPy's scalars": in_one_cell("[np.float32({}), np.float32({})]"),
    "title as wide as the header": "Run,Monday,lab,robot,arm,left\n" + CLEAN,
    "mixed case": CLEAN.replace("obs_0", "Obs_0"),
    "typeset minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "scalar tensors": CLEAN.replace("0.25", '"tensor(0.25, grad_fn=<AddBackward0>)"'),
    "no brackets": in_one_cell("{} {}"),
    "no brackets, with commas": in_one_cell("{},{}"),
    "decimal commas in a list": in_one_cell("[{}; {}]").replace(".5", ",5"),
    "list of arrays": in_one_cell("[array({}, dtype=float32), array({}, dtype=float32)]"),
    "tensor": in_one_cell("tensor([{}, {}], device='cuda:0')"),
}


@pytest.fixture
def load(tmp_path):
    def run(content, name="log.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Imported(tmp_path / name, tmp_path, **options)

    return run


def assert_clean(data):
    assert_array_equal(data["obs"], [[0.5, -1], [1.5, -2], [2.5, -3]], strict=True)
    assert_array_equal(data["action"], [1, 0, 1], strict=True)
    assert data["reward"].tolist() == [0, 0.25, 1]
    assert (data.where("terminated"), data.where("truncated"), data.lengths) == ([1], [2], [2, 1])
    assert len(data.schema) == 6


@pytest.mark.parametrize("way", SAVED)
def test_csv_as_people_save_it(load, way):
    assert_clean(load(SAVED[way]))


def test_other_containers(tmp_path, load):
    assert_clean(load(gzip.compress(CLEAN.encode()), "log.csv.gz"))
    assert_clean(load(CLEAN, "log.txt", format="table"))
    frame = pd.read_csv(tmp_path / "log.txt")
    frame["obs"] = list(np.stack([frame.pop("obs_0"), frame.pop("obs_1")], axis=1))
    assert_clean(load(frame.set_axis([5, 3, 9]).to_parquet(), "log.parquet"))
    assert_clean(load("\ufeff" + frame.to_json(orient="records", lines=True), "log.jsonl"))
    frame.to_feather(tmp_path / "log.arrow")
    assert_clean(Imported(tmp_path / "log.arrow", tmp_path))
    frame.to_parquet(tmp_path / "hive", partition_cols=["episode"])
    assert_clean(Imported(tmp_path / "hive", tmp_path))


def test_what_python_and_polars_write(tmp_path, load):
    lines = (json.dumps({"obs": {"x": [n, np.nan]}, "task": "a", "done": True}) for n in (0, 1))
    assert_array_equal(load("\n".join(lines), "log.jsonl")["obs"]["x"], [[0, np.nan], [1, np.nan]])
    polars = pytest.importorskip("polars")
    task = polars.Series(["a", "b"], dtype=polars.Categorical)
    frame = polars.DataFrame({"episode": [0, 1], "obs": ["x", None], "task": task})
    frame.write_ipc(tmp_path / "log.arrow")
    data = Imported(tmp_path / "log.arrow", tmp_path)
    assert (list(data["obs"]), data.facts) == (["x", ""], {"task": ["a", "b"]})


def test_matrices_in_a_cell_and_columns_by_name(load):
    images = np.arange(24).reshape(2, 2, 3, 2)
    frame = pd.DataFrame({"obs_image": list(images), "obs_x": [1, 2], "u": [3, 4], "v": [5.5, 6]})
    data = load(frame.assign(task="lift").to_csv(), roles={"action": ["u", "v"]})
    assert_equal(data["obs"], {"image": images, "x": [1, 2]})
    assert data["action"].tolist() == [[3, 5.5], [4, 6]]
    assert (data.attrs["names"], data.facts) == ({"action": ["u", "v"]}, {"task": ["lift"]})


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_types_hold_over_the_whole_of_a_long_file(load, name):
    rows = [{"obs": n, "reward": 0, "cost": None, "say": "x" * 5000} for n in range(1000)]
    rows += [{"obs": 0, "reward": 0.5, "cost": 2, "say": ""}]
    text = pd.DataFrame(rows, dtype=object).to_csv()
    data = load(text if name == "log.csv" else "\n".join(map(json.dumps, rows)), name)
    assert (data["reward"].sum(), data["obs"].dtype) == (0.5, np.int64)
    assert_array_equal(data["cost"], [np.nan] * 1000 + [2])
    assert list(data["say"]) == [row["say"] for row in rows]
    assert "missing values of 'cost'" in data.warnings


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN.replace("0.25", "#DIV/0!"), "a.csv", "'reward' holds '#DIV/0!' among its numbers"),
        (EUROPEAN.replace("1;1;F", "1;1.000;F"), "a.csv", "separators of thousands"),
        (CLEAN.replace("0.25", '"1,250"'), "a.csv", "separators of thousands"),
        ("obs;reward\n0,5;1.000\n1,5;750", "a.csv", "'1.000', and may have separators"),
        ("obs;reward\n0.5;1,000\n1.5;750", "a.csv", "'1,000', and may have separators"),
        ("obs;reward\n0;1.000,5\n1;2.500,25", "a.csv", "separators of thousands"),
        ("obs;reward\n0;1 000\n1;2 500", "a.csv", "separators of thousands"),
        ("obs,reward\n1,50%", "a.csv", "'reward' holds text, such as '50%'"),
        ("obs,reward\n1,(5)", "a.csv", "'reward' holds text"),
        ('obs,action\n"[[1,2,3],[4]]",0', "a.csv", "nested lists of varying length"),
        ('obs,action\n"[[1,2]]",0\n"[[1],[2]]",0', "a.csv", "nested lists of varying length"),
        ('obs,action\n"[1, 2]",0\n"[1, 2",0', "a.csv", "cut short"),
        (CLEAN.replace("-2", "oops"), "a.csv", "column 'obs_1', which holds 'oops'"),
        (CLEAN.replace("True", ""), "a.csv", "flag 'done' holds nan at row 1"),
        (CLEAN.replace("\n1,", "\n,"), "a.csv", "'episode' is empty at row 2"),
        (CLEAN + "1,2.5", "a.csv", "Expected 6 columns, got 2: 1,2.5; mend that row"),
        (CLEAN.partition("\n")[2], "a.csv", "found no header"),
        (CLEAN.partition("\n")[0], "a.csv", "no steps"),
        (CLEAN.replace("action", "reward"), "a.csv", "two columns are named 'reward'"),
        (in_one_cell("[{} ... {}]"), "a.csv", r"printed with '\.\.\.'"),
        ("a,b\n1,2\n", "a.csv", "no known format has the keys 'a', 'b'"),
        ('{"obs": [1]}\n{"obs": [1, 2]}', "a.jsonl", "'obs' has rows of 1 and of 2 values"),
        ('[{"obs": 1}]', "a.jsonl", "orient='records', lines=True"),
        ('{"type": "SampleBatch", "obs": "BCJNGGhA", "t": [0]}', "a.json", "output_compress_col"),
        ("version https://git-lfs.github.com/spec/v1", "a.parquet", "git lfs pull"),
        ("PAR1 and no more", "a.parquet", "cut short"),
    ],
)
def test_a_refusal_names_the_cause(load, content, name, message):
    with pytest.raises(DatasetError, match=message):
        load(content, name)


@pytest.mark.parametrize(
    ("content", "obs", "warning"),
    [
        ('obs,action\n"1,2",0', [1.2], "read as decimal commas"),
        ("obs;action\n1.250;0", [1.25], "read as a decimal point"),
        ("obs,,action\n1,2,0", [1], "skipped column 2"),
        ("obs,action\n5 m,0", ["5 m"], "'obs' is stored as text"),
        ("obs_0,obs_2,action\n1,2,0", [[1, 2]], "joined into the vector 'obs'"),
        ('obs,say\n1,"hello\n2,bye\n', [1], "close the quote"),
        ("step,obs\n8,2\n0,0\n4,1", [2, 0, 1], "does not order the rows"),
        ("episode,step,obs\n0.0,1.0,1\n0.0,0.0,0", [0, 1], "brought together"),
    ],
)
def test_a_guess_is_never_silent(load, content, obs, warning):
    data = load(content)
    assert_array_equal(data["obs"], obs)
    assert warning in data.warnings


def steps(*lengths):
    episode = np.repeat(np.arange(len(lengths)), lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    return pd.DataFrame({"episode": episode, "step": step, "obs": episode * 100 + step})


def test_rows_in_any_order_are_put_in_their_episodes(load):
    frame = steps(5, 3, 4)
    data = load(frame.sample(frac=1, random_state=0).to_csv())
    found = np.split(data["obs"], np.cumsum(data.lengths)[:-1])
    assert sorted(map(list, found)) == frame.groupby("episode")["obs"].apply(list).tolist()
    assert "brought together" in data.warnings


def test_a_vector_environments_log_is_pulled_apart(load):
    frame = pd.DataFrame({"env": [0, 1] * 3, "obs": range(6), "terminated": flags(6, 1)})
    data = load(frame.assign(truncated=False).to_csv())
    assert (data["obs"].tolist(), data.lengths) == ([0, 2, 4, 1, 3, 5], [3, 1, 2])


def test_ids_used_twice_and_left_out_steps_never_join_rows(load):
    assert load(pd.concat([steps(3, 4), steps(5, 2)]).to_csv()).lengths == [3, 5, 4, 2]
    data = load(steps(6, 3).drop(index=2).to_csv())
    assert data.lengths == [2, 3, 3]
    assert "skips steps" in data.warnings


def test_a_flag_that_stays_on_ends_its_episode_once(load):
    data = load(steps(4, 2).assign(done=flags(6, 2, 3)).to_csv())
    assert (data.lengths, data.where("terminated")) == ([4, 2], [3])
    assert data.where("raw_terminated") == [2, 3]


def test_shards_share_episodes_and_the_logs_of_runs_do_not(tmp_path):
    for folder in ("shards", "runs", "episodes"):
        (tmp_path / folder).mkdir()
    frame = steps(3, 4, 2).drop(columns="step")
    frame[:5].to_parquet(tmp_path / "shards" / "train-0.parquet")
    frame[5:].to_parquet(tmp_path / "shards" / "train-1.parquet")
    frame[:2].to_parquet(tmp_path / "shards" / "test-0.parquet")
    data = Imported(tmp_path / "shards", tmp_path)
    assert (data.lengths, data.facts["split"]) == ([2, 3, 4, 2], ["test", *["train"] * 3])
    for count in (2, 10):
        frame[:count].to_csv(tmp_path / "runs" / f"{count}.csv")
        frame[:count].drop(columns="episode").to_csv(tmp_path / "episodes" / f"{count}.csv")
    assert Imported(tmp_path / "runs", tmp_path).lengths == [2, 3, 4, 2]
    assert Imported(tmp_path / "episodes", tmp_path).lengths == [2, 9]


def test_rllibs_public_file(tmp_path):
    data = Imported(shared("rllib/small.json"), tmp_path)
    assert data.lengths == [56, 26, 20]
    assert (data["reward"].sum(), data["action"].sum()) == (102, 53)
    assert_array_equal(data["next_obs"][:55], data["obs"][1:56])


def test_rllibs_episodes_span_batches_and_files(tmp_path):
    (tmp_path / "out").mkdir()
    for n, (id, times, done) in enumerate([("a", [0, 1], 0), ("b", [0], 1), ("a", [2, 3], 1)]):
        batch = {"type": "SampleBatch", "eps_id": [id] * len(times), "t": times, "obs": times}
        batch["terminateds"] = flags(len(times), len(times) - done).tolist()
        (tmp_path / "out" / f"output-{n}.json").write_text(json.dumps(batch))
    data = Imported(tmp_path / "out", tmp_path)
    assert data["obs"].ravel().tolist() == [0, 1, 2, 3, 0]
    assert data.where("terminated") == [3, 4]


@pytest.fixture
def exported(tmp_path):
    """Demonstrations with no reward, and with names that a table would take for something else."""
    rng = np.random.default_rng(0)
    with ReplayBuffer(tmp_path / "store", output="numpy") as buffer:
        buffer.extend(
            obs={"image": rng.integers(0, 255, (5, 2, 3), np.uint8), "pair": (range(5), [1.5] * 5)},
            action=rng.random((5, 2)).astype(np.float16),
            terminated=flags(5, 2),
            truncated=flags(5, 4),
            step=[9, 8, 7, 6, 5],
            env=[0, 1, 0, 1, 0],
            x_0=[np.nan] * 5,
            task=list("aäbcd"),
        )
        buffer.label([0, 3], success=[True, False], task=["lift", "drop"])
        buffer.label(3, score=0.5)
        buffer.attrs.update(fps=10, names={"action": ["u", "v"]})
        export_dataset(buffer, tmp_path / "out.parquet", format="parquet")
    return tmp_path / "out.parquet"


def test_an_export_comes_back_equal(tmp_path, exported):
    data = Imported(exported, tmp_path)
    with ReplayBuffer(tmp_path / "store", output="numpy") as buffer:
        assert_equal(dict(data.rows), dict(buffer[:]))
        assert data.schema == dict(buffer.schema)
    labels = {"success": [True, False], "task": ["lift", "drop"], "score": [np.nan, 0.5]}
    assert_equal(data.facts, labels)
    assert (data.attrs["fps"], data.attrs["names"]) == (10, {"action": ["u", "v"]})
    pq.write_table(pq.read_table(exported).take([4, 3, 0]), tmp_path / "less.parquet")
    less = Imported(tmp_path / "less.parquet", tmp_path)
    assert (less["step"].tolist(), less.facts["task"]) == ([6, 5, 9], ["drop", "lift"])


def test_an_export_answers_queries(exported):
    frame = pd.read_parquet(exported)
    assert frame[["episode", "step"]].values.tolist() == [[0, 0], [0, 1], [0, 2], [1, 0], [1, 1]]
    assert frame[frame.success].raw_step.tolist() == [9, 8, 7]
    polars, duckdb = pytest.importorskip("polars"), pytest.importorskip("duckdb")
    images = polars.read_parquet(exported)["obs/image"].to_numpy()
    assert_array_equal(images, [np.stack(image) for image in frame["obs/image"]])
    query = f"select label_task, count(*), sum(action[1]) from '{exported}' group by 1 order by 2"
    first = np.stack(frame.action)[:, 0].astype(float)
    expected = [("drop", 2, first[3:].sum()), ("lift", 3, first[:3].sum())]
    assert duckdb.sql(query).fetchall() == expected


def test_ids_that_differ_only_as_text_are_warned_of_and_the_advice_works(tmp_path):
    text = "episode,obs,action\n1.1,0,0\n1.1,1,0\n1.10,2,0\n"
    (tmp_path / "points.csv").write_text(text)
    (tmp_path / "dashes.csv").write_text(text.replace(".", "-"))
    with pytest.warns(UserWarning, match="1.1 and 1.10 are one episode"):
        import_dataset(tmp_path / "points.csv", tmp_path / "points").close()
    with import_dataset(tmp_path / "dashes.csv", tmp_path / "dashes") as buffer:
        assert buffer.episode_table()["length"].tolist() == [2, 1]
