"""Parquet, CSV and JSON Lines, written and read by the libraries that people use."""

import gzip
import io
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
    "UTF-32": CLEAN.encode("utf-32"),
    "groups above the header": ",obs,,action,reward,\n" + CLEAN,
    "details above the header": "Episode log,,,,,\nseed,3,,,,\n" + CLEAN,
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
    "a title that names a role": "Action log, Monday\n" + CLEAN,
    "a wide title that names a role": "Reward log,a,b,c,d,e,f,g\n" + CLEAN,
    "details that name a role": "reward,dense\nseed,3\nrate,0.1\nbatch,64\nenvs,1\n" + CLEAN,
    "padded details that name a role": "Action log,Monday,,,,\nseed,3,,,,\n" + CLEAN,
    "a header that wraps": CLEAN.replace("obs_0", '"obs_0\n"'),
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
    assert (list(data["obs"]), data.told) == (["x", ""], {"task": ["a", "b"]})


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
        (CLEAN.replace("0.25", "#DIV/0!"), "a.csv", "'reward' holds '#DIV/0!' in data row 2"),
        (EUROPEAN.replace("1;1;F", "1;1.000;F"), "a.csv", "separators of thousands"),
        (CLEAN.replace("0.25", '"1,250"'), "a.csv", "separators of thousands"),
        ("obs;reward\n0,5;1.000\n1,5;750", "a.csv", "'1.000' in data row 1.* ambiguous"),
        ("obs;reward\n0.5;1,000\n1.5;750", "a.csv", "'1,000' in data row 1.* ambiguous"),
        ("obs;reward\n0;1.000,5\n1;2.500,25", "a.csv", "separators of thousands"),
        ("obs;reward\n0;1 000\n1;2 500", "a.csv", "separators of thousands"),
        ("obs,reward\n1,50%", "a.csv", "'reward' holds text, such as '50%'"),
        ("obs,reward\n1,(5)", "a.csv", "'reward' holds text"),
        ('obs,action\n"[[1,2,3],[4]]",0', "a.csv", "nested lists of varying length"),
        ('obs,action\n"[[1,2]]",0\n"[[1],[2]]",0', "a.csv", "nested lists of varying length"),
        ('obs,action\n"[1, 2]",0\n"[1, 2",0', "a.csv", r"'\[1, 2' in data row 2"),
        ('obs,action\n"1,2",0\n"3,4",0', "a.csv", "'1,2' in data row 1.* ambiguous"),
        ('obs,reward\n"[1,2;3,4]",0.5', "a.csv", "in data row 1.* ambiguous"),
        ("obs;action\n1.250;0", "a.csv", "'1.250' in data row 1.* ambiguous"),
        ('obs,say\n1,"hello\n2,bye\n', "a.csv", "close the quote"),
        ("obs_0,obs_1\n1,left\n2,right", "a.csv", "'obs_1', which holds 'left' in data row 1"),
        ("obs,cost\n1,2\n2,3\n3,oops", "a.csv", "'cost' holds 'oops' in data row 3"),
        ('{"obs": 1}\n{"obs": 2}\n{"obs": "x"}', "a.jsonl", "'obs' holds 'x' in data row 3"),
        ('{"obs": 0.5}\n{"obs": 9007199254740993}', "a.jsonl", "9007199254740993 in data row 2"),
        ("obs\n0.5\n9007199254740993", "a.csv", "row .*9007199254740993 would be rounded"),
        (
            "obs;done\n-9007199254740993;0\n0,5;1",
            "a.csv",
            "row .*-9007199254740993 would be rounded",
        ),
        ("obs\n-1\n18446744073709551615", "a.csv", "row .*18446744073709551615 would be rounded"),
        ("obs,done\n[0.5 9007199254740993],1", "a.csv", "row .*9007199254740993 would be rounded"),
        ("obs_0,obs_1\n0.5,9007199254740993", "a.csv", "'obs_1'.*data row 1.*rounded"),
        ('{"obs": null}\n{"obs": 9007199254740993}', "a.jsonl", "would be rounded"),
        ('{"obs": 1}\n\n{"obs": ', "a.jsonl", "line 3 is not valid JSON"),
        ('[{"obs": 1}, {"obs": 2}', "a.json", "not valid JSON"),
        ('{"obs": ' + "[" * 70 + "1" + "]" * 70 + "}", "a.jsonl", "nested over 16 deep"),
        ('{"obs": 1, "obs": 2}\n', "a.jsonl", 'line 1 .*duplicate key "obs"'),
        ('[{"obs": 1}, 5]', "a.json", "5 is no step"),
        ("version https://git-lfs.github.com/spec/v1", "a.json", "git lfs pull"),
        ("version https://git-lfs.github.com/spec/v1", "a.jsonl", "git lfs pull"),
        (CLEAN.replace("-2", "oops"), "a.csv", "column 'obs_1', which holds 'oops'"),
        (CLEAN.replace("True", ""), "a.csv", "flag 'done' holds nan at row 1"),
        (CLEAN.replace("\n1,", "\n,"), "a.csv", "'episode' is empty at row 2"),
        (CLEAN + "1,2.5", "a.csv", "Expected 6 columns, got 2: 1,2.5; mend that row"),
        (CLEAN.partition("\n")[2], "a.csv", "the keys '0', '1'.*roles="),
        (CLEAN.partition("\n")[0], "a.csv", "no steps"),
        (CLEAN.replace("action", "reward"), "a.csv", "'reward' is the name of two columns"),
        (in_one_cell("[{} ... {}]"), "a.csv", r"printed with '\.\.\.'"),
        pytest.param(f'"{"1 " * 70_000}",0', "a.csv", "no row that can be read", id="huge"),
        ("obs;action\n1\n2", "a.csv", "put commas, semicolons or tabs between"),
        ("# obs action\n1.0 2.0", "a.csv", "put commas, semicolons or tabs between"),
        ("obs,action\n0,1.5,2\n1,2.5,3", "a.csv", "Expected 2 columns, got 3"),
        ("a,b\n1,2\n", "a.csv", "no known format has the keys 'a', 'b'"),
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
        ("Monday\nobs,action\n1,0", [1], "skipped the lines above row 2"),
        ('obs,tags\n1,"[1,2]"\n2,[]', [1, 2], "lists of 'tags' vary in length"),
        ("obs,say,status\nhall,step forward,done\nyard,x,y", ["hall", "yard"], "read as one"),
        (",obs,action\na,state one,go\nb,state two,stop", ["state one", "state two"], "column 1"),
        ("obs,say,x\nstate one,act now,done\nb,c,d", ["state one", "b"], "read as one"),
        ("obs,,action\n1,2,0", [1], "skipped column 2"),
        ("obs,action\n5 m,0", ["5 m"], "'obs' is stored as text"),
        ("obs_0,obs_2,action\n1,2,0", [[1, 2]], "joined into the vector 'obs'"),
        ("step,obs\n8,2\n0,0\n4,1", [2, 0, 1], "does not order the rows"),
        ("episode,step,obs\n0.0,1.0,1\n0.0,0.0,0", [0, 1], "brought together"),
    ],
)
def test_a_guess_is_never_silent(load, content, obs, warning):
    data = load(content)
    assert_array_equal(data["obs"], obs)
    assert warning in data.warnings


@pytest.mark.parametrize("space", [" ", "\N{NO-BREAK SPACE}"])
@pytest.mark.parametrize("others", ["-2", "2 300,5"])
@pytest.mark.parametrize("name", ["obs_1", "obs_y"])
def test_a_number_with_a_space_is_named_and_takes_no_dimension_away(load, space, others, name):
    text = f"obs_0;{name};action\n0,5;1 200,5;1\n1,5;{others};0\n2,5;{others};0"
    with pytest.raises(DatasetError, match=f"'{name}'.* holds '1.+200,5' in data row 1"):
        load(text.replace(" ", space))


def test_large_numbers_that_a_float_holds_are_kept(load):
    data = load(f"obs_0,obs_1\n0.5,{2**60}\n{2**60},1\n1e30,2")
    assert data["obs"].tolist() == [[0.5, 2**60], [2**60, 1], [1e30, 2]]


WESTERN = ["größe heben", "déplacer à gauche", "niño", "5 °C", "3 µm", "12 €", "naïve", "£5", "Ø 5"]
WESTERN += ["« oui »", "Škoda", "„heben“", "robot\u2019s “arm”", "a \u2013 b", "§ 5", "5 ‰", "œuf"]
WESTERN += ["Œuvre", "l\u2019œil", "œuf cassé", "tête", "maître", "maçã", "così", "¡sí!", "2 m³"]
WESTERN += ["café", "pièce arrière", "arrêt", "høj kø", "løft æsken", "però più", "¿qué?", "”lyft”"]
WESTERN += ["Noël", "mañana", "Venerdì", "skoða, þrír rauðir", "geüpload"]
WESTERN += ["þrír rauðir kubbar á borði, ýta þeim síðan í kassann við dyrnar, það er búið"]
EASTERN = ["podnieś kubek", "śruba", "zamknięte pudło", "ręka", "dłoń", "żaba", "kočka", "tři"]
EASTERN += ["věc", "kůň", "ključ", "kuća", "erő", "tű", "cană", "ľad"]


@pytest.mark.parametrize("task", WESTERN)
def test_a_western_spreadsheets_text_is_read(load, task):
    assert load(f"obs;task\n0,5;{task}".encode("cp1252")).facts == {"task": [task]}


@pytest.mark.parametrize(
    ("task", "encoding", "named"),
    [
        ("把红色的方块放进盒子里", "gbk", "(?i)GB18030"),
        ("左", "gbk", ""),
        ("コップを持ち上げる", "shift_jis", "(?i)cp932"),
        ("podnieś kubek i włóż go do pudła", "cp1250", "1250"),
        ("поднять чашку", "cp1251", "1251"),
        *((task, "cp1250", "") for task in EASTERN),
        ("kap\u0131y\u0131 aç", "cp1254", ""),
        *((task, "mac-roman", "") for task in (*WESTERN[:3], "Tür", "posición")),
        *((task, "cp850", "") for task in (*WESTERN[:3], "schön")),
    ],
)
def test_text_in_another_encoding_is_never_garbled(load, task, encoding, named):
    text = f"obs,task\n0.5,{task}\n"
    with pytest.raises(DatasetError, match=f"{named}.*pass its encoding="):
        load(text.encode(encoding))
    assert load(text.encode(encoding), encoding=encoding).facts == {"task": [task]}
    assert load(text.encode("utf-32"), encoding=encoding).facts == {"task": [task]}


def test_an_encoding_that_does_not_fit_is_refused(load):
    with pytest.raises(DatasetError, match="'hex' is no encoding"):
        load("obs\n1\n", encoding="hex")
    with pytest.raises(DatasetError, match="not all of the text is ascii; pass its encoding="):
        load("obs,task\n1,café\n".encode("cp1252"), encoding="ascii")


@pytest.mark.parametrize("header", ["", "0,1,2,3\n", "Monday\n0,1,2,3\n"])
def test_columns_without_names_go_by_number(load, header):
    roles = {"obs": ["0", "1"], "action": "2", "terminated": "3"}
    data = load(header + ",2,3,0\n0,1,2,1\n1.5,2,4,0\n", roles=roles)
    assert_array_equal(data["obs"], [[np.nan, 2], [0, 1], [1.5, 2]])
    assert (data["action"].tolist(), data.lengths) == ([3, 2, 4], [2, 1])
    assert ("0, 1, 2, 3 was read as the header" in data.warnings) == bool(header)


@pytest.mark.parametrize("delimiter", "\t;|,")
@pytest.mark.parametrize("name", ["pose (m, x, y, z)", "a;b;c;d;e", "p(a|s) q(s|a) v(a|b|c)"])
def test_a_name_may_have_any_delimiter(load, delimiter, name):
    frame = pd.DataFrame({"obs": [1.5, 2.5], name: [3, 4]})
    data = load(frame.to_csv(sep=delimiter, index=False))
    assert (data["obs"].tolist(), data[name].tolist()) == ([1.5, 2.5], [3, 4])


def test_only_one_character_is_the_delimiter(load):
    assert load("obs,action,p(a|s)\n1,0,0.5")["p(a|s)"].tolist() == [0.5]
    assert load("0,5;1,5\n2,5;3,5", roles={"obs": 0})["obs"].tolist() == [0.5, 2.5]


def test_a_json_list_of_steps(tmp_path, load):
    frame = pd.read_csv(io.StringIO(CLEAN))
    assert_clean(load(frame.to_json(orient="records", indent=2), "log.json"))
    data = load(frame.to_json(orient="values"), "log.json", roles={"obs": ["1", "2"], "done": "5"})
    assert (data["obs"][:, 1].tolist(), data.lengths) == ([-1, -2, -3], [2, 1])
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "a.json").write_text('[{"file": "log.csv"}]')
    (tmp_path / "set" / "log.csv").write_text(CLEAN)
    assert_clean(data := Imported(tmp_path / "set", tmp_path))
    assert "skipped 'a.json'" in data.warnings


@pytest.mark.parametrize(("note", "value"), [("ok", 1.0), ("Infinity", 1.0), ("NaN", -np.inf)])
def test_no_word_or_value_changes_how_other_json_is_read(load, note, value):
    step = {"obs": value, "note": note, "time": "1970-01-01T00:01:00", "seed": 2**64 - 1}
    data = load(json.dumps(step | {"tags": ["a"], "infos": {}}), "log.jsonl")
    found = [np.asarray(data[name]).item() for name in (*step, "tags")]
    assert found == [value, note, 60, 2**64 - 1, '["a"]']
    assert "skipped 'infos'" in data.warnings


@pytest.mark.parametrize(
    ("content", "name", "key"),
    [
        ("obs,cost\n1,2\n2,oops", "a.csv", "cost"),
        ("obs,Rewards\n1,2\n2,oops", "a.csv", "reward"),
        ("obs,done\n1,0\n2,7", "a.csv", "done"),
        ("obs,episode\n1,0\n2,oops", "a.csv", "episode"),
        ("obs,episode\n1,0\n2,", "a.csv", "episode"),
        ("obs,action,action\n1,0,0\n2,0,0", "a.csv", "action"),
        ("obs,action_0,action_1\n1,0,0\n2,0,oops", "a.csv", "action"),
        ('{"obs": 1, "a": {"b": 1}}\n{"obs": 2, "a": {"b": [1]}}', "a.jsonl", "a"),
    ],
)
def test_skip_gets_past_any_column(load, content, name, key):
    with pytest.raises(DatasetError):
        load(content, name)
    assert load(content, name, skip=[key])["obs"].tolist() == [1, 2]


def test_skip_gets_past_a_damaged_column_of_parquet(tmp_path, load):
    pq.write_table(pa.table({"obs": [1, 2], "cost": [3, 4]}), path := tmp_path / "a.parquet")
    data = bytearray(path.read_bytes())
    at = pq.read_metadata(path).row_group(0).column(1).data_page_offset
    data[at : at + 8] = b"\xff" * 8
    with pytest.raises(DatasetError, match=r"(?s)damaged.*skip=\['cost'\]"):
        load(bytes(data), "b.parquet")
    assert load(bytes(data), "b.parquet", skip=["cost"])["obs"].tolist() == [1, 2]


def test_every_kind_of_arrow_column_is_imported_or_listed(tmp_path):
    tensors = np.arange(12.0).reshape(2, 3, 2).transpose(0, 2, 1)
    columns = {
        "obs": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        "gaps": pa.array([None, [[1, None]]], pa.list_(pa.list_(pa.int8(), 2))),
        "flag": [True, None],
        "wait": pa.array([1500, 0], pa.duration("ms")),
        "day": pa.array([0, 1], pa.date32()),
        "events": [[], [{"say": "hi"}]],
        "ragged": [[1], [1, 2]],
        "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int8())),
        "empty": pa.nulls(2),
        "blob": [b"a", b"b"],
        "digest": pa.array([b"ab", None], pa.binary(2)),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    data = Imported(tmp_path / "a.parquet", tmp_path)
    assert_array_equal(data["obs"], tensors)
    assert_array_equal(data["gaps"], [[[np.nan, np.nan]], [[1, np.nan]]])
    assert_equal([data["flag"], data["wait"]], [[1, np.nan], [1.5, 0]])
    assert (data["day"][1], list(data["events"])) == ("1970-01-02", ["[]", '[{"say": "hi"}]'])
    assert data["ragged"].tolist() == [[1, 0], [1, 2]]
    for name in ("map", "empty", "blob", "digest"):
        assert f"skipped {name!r}" in data.warnings


def test_text_is_no_image_whatever_its_name(load):
    data = load(json.dumps({"obs": 1, "file": {"bytes": "5 kB", "path": "a"}}), "a.jsonl")
    assert list(data["file"]["bytes"]) == ["5 kB"]


def test_obs1_and_obs2_are_a_vector_unless_one_follows_the_other(load):
    assert load("obs1,obs2\n0,1\n1,2\n2,3\n3,4")["next_obs"].tolist() == [1, 2, 3, 4]
    assert load("obs1,obs2\n0,5\n1,6")["obs"].tolist() == [[0, 5], [1, 6]]


def test_a_damaged_file_among_others_is_refused_or_left_out(tmp_path):
    (tmp_path / "set").mkdir()
    for name, text in enumerate(['{"obs": 1}', "", '{"obs": 3}']):
        (tmp_path / "set" / f"{name}.jsonl").write_text(text)
    with pytest.raises(DatasetError, match=r"1\.jsonl is empty.*skip_incomplete"):
        Imported(tmp_path / "set", tmp_path)
    data = Imported(tmp_path / "set", tmp_path, skip_incomplete=True)
    assert (data["obs"].tolist(), data.lengths) == ([1, 3], [1, 1])
    assert "1.jsonl" in data.warnings


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"obs": "left", "action": 0}', "'obs' holds 'left' in data row 1 of 1.jsonl"),
        ('{"obs": 1, "action": "\\ud800"}', "1.jsonl: line 1 is not valid JSON"),
        ('{"obs": [1, 2], "action": 0}', r"'obs' holds \[1, 2\] in data row 1 of 1.jsonl"),
        ('{"action": 0}', "'obs' is missing from 1.jsonl"),
        (
            '{"obs": 1, "action": 0, "reward": 1}',
            "'reward' is missing from the files before 1.jsonl",
        ),
    ],
)
def test_the_files_of_a_table_must_agree(tmp_path, second, message):
    (tmp_path / "set").mkdir()
    for name, text in enumerate(['{"obs": 1, "action": 0}', second]):
        (tmp_path / "set" / f"{name}.jsonl").write_text(text)
    with pytest.raises(DatasetError, match=message):
        Imported(tmp_path / "set", tmp_path)


def test_a_file_that_breaks_off_late_leaves_nothing_behind(tmp_path):
    (tmp_path / "set").mkdir()
    late = pa.table({"obs": np.full((20, 1 << 15), 0.5).tolist(), "odd": range(20)})
    pq.write_table(late, path := tmp_path / "set" / "0.parquet", row_group_size=10)
    data = bytearray(path.read_bytes())
    at = pq.read_metadata(path).row_group(1).column(0).data_page_offset
    data[at : at + 8] = b"\xff" * 8
    path.write_bytes(data)
    pq.write_table(pa.table({"obs": [1, 2]}), tmp_path / "set" / "1.parquet")
    got = Imported(tmp_path / "set", tmp_path, skip_incomplete=True)
    assert_array_equal(got["obs"], [1, 2], strict=True)


@pytest.mark.parametrize("nothing", [None, {}])
def test_a_long_run_of_blanks_changes_no_column(load, nothing):
    first = {"obs": {"x": 0}, "action": {"x": 1}, "when": "1970-01-02", "say": "hello"}
    blank = {"obs": {"x": 0}, "action": nothing, "when": "", "say": "1970-01-01"}
    steps = [first] * 600 + [blank] * 1400
    data = load("\n".join(json.dumps(step | {"pad": "x" * 1000}) for step in steps), "a.jsonl")
    assert_array_equal(data["action"]["x"], [1] * 600 + [np.nan] * 1400)
    assert_array_equal(data["when"], [86400] * 600 + [np.nan] * 1400)
    assert list(data["say"]) == [step["say"] for step in steps]


def test_a_line_is_named_far_into_a_file(load):
    lines = [json.dumps({"obs": n, "say": "x" * 1000}) for n in range(1500)]
    with pytest.raises(DatasetError, match="line 1502 is not valid JSON"):
        load("\n".join([*lines, "", '{"obs": 1}, {"obs": 2}']), "a.jsonl")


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


CLOCKS = {
    "every fourth frame": lambda frame: frame.assign(step=frame["step"] * 4),
    "seconds": lambda frame: frame.assign(timestamp=frame["step"] / 30).drop(columns="step"),
    "one count, no ids": lambda frame: frame.assign(step=frame.index).drop(columns="episode"),
    "no ids": lambda frame: frame.drop(columns="episode"),
}
ORDERS = [np.arange(22)[::-1], np.random.default_rng(0).permutation(22)]


def two_runs(frame):
    return frame.assign(seed=frame["episode"] // 2, episode=frame["episode"] % 2)


@pytest.mark.parametrize("order", ORDERS)
def test_runs_that_reuse_ids_are_kept_apart(load, order):
    frame = steps(5, 7, 4, 6).assign(terminated=flags(22, 4, 11, 15, 21))
    data = load(two_runs(frame).iloc[order].to_csv())
    found = np.split(data["obs"], np.cumsum(data.lengths)[:-1])
    assert sorted(map(list, found)) == frame.groupby("episode")["obs"].apply(list).tolist()


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("order", ORDERS)
def test_rows_that_a_clock_shows_to_be_out_of_order_are_refused(load, clock, order):
    frame = CLOCKS[clock](steps(5, 7, 4, 6).assign(terminated=flags(22, 4, 11, 15, 21)))
    with pytest.raises(DatasetError, match=r"out of order.*roles=\{'step': None\}"):
        load(text := frame.iloc[order].to_csv())
    kept = load(text, roles={"step": None, "episode": None})
    assert kept["obs"].tolist() == frame["obs"].iloc[order].tolist()
    assert load(frame.to_csv()).lengths == [5, 7, 4, 6]


def test_pieces_of_an_episode_that_are_out_of_order_are_refused(load):
    frame = CLOCKS["every fourth frame"](steps(40))
    with pytest.raises(DatasetError, match="out of order"):
        load(pd.concat([frame[25:], frame[:25]]).to_csv())


@pytest.mark.parametrize(
    "column",
    [
        {"time": np.random.default_rng(0).random(22)},
        {"time": np.arange(22)[::-1]},
        {"timestamp": np.arange(22) - 3.5 * (np.arange(22) > 8)},
        {"seed": np.arange(22)},
    ],
    ids=["durations", "time left", "a clock that is set back", "a seed for each step"],
)
def test_other_columns_leave_the_order_alone(load, column):
    frame = steps(5, 7, 4, 6).drop(columns="step")
    data = load(frame.assign(**column).to_csv())
    assert (data["obs"].tolist(), data.lengths) == (frame["obs"].tolist(), [5, 7, 4, 6])


def test_runs_that_number_their_episodes_alike_stay_apart(load):
    frame = two_runs(steps(5, 7, 4, 6)).drop(columns="step")
    assert load(frame.to_csv()).lengths == [5, 7, 4, 6]


@pytest.mark.parametrize("rows", [[0, 1, 2, 4, 5], [0, 1, 2, 3, 2, 3, 4, 5]])
def test_an_episode_whose_steps_are_lost_or_repeated_is_not_complete(load, rows):
    data = load(steps(6, 3).iloc[[*rows, 6, 7, 8]].to_csv())
    assert data.labels["complete"].tolist() == [False, False, True]


def test_flags_whose_names_start_with_is(load):
    frame = steps(2, 2).assign(is_terminal=flags(4, 1), is_truncated=flags(4, 3))
    assert load(frame.to_csv()).labels["ending"].tolist() == ["terminated", "truncated"]


def test_a_vector_environments_log_is_pulled_apart(load):
    frame = pd.DataFrame({"env": [0, 1] * 3, "obs": range(6), "terminated": flags(6, 1)})
    data = load(frame.assign(truncated=False).to_csv())
    assert (data["obs"].tolist(), data.lengths) == ([0, 2, 4, 1, 3, 5], [3, 1, 2])


def test_the_rows_of_agents_in_turn(load):
    obs = np.arange(4).repeat(3) + np.tile([0, 100, 200], 4)
    frame = pd.DataFrame({"obs": obs, "next_obs": obs + 1, "terminated": obs % 100 == 3})
    with pytest.raises(DatasetError, match="streams=3"):
        load(frame.to_csv())
    data = load(frame.to_csv(), streams=3)
    assert (data["obs"].tolist(), data.lengths) == (sorted(obs), [4, 4, 4])


def test_episodes_keep_their_numbers(load):
    assert load("episode,obs\n7,0\n3,1\n7,2").numbers == [7, 3]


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


def test_each_split_has_its_own_resets(tmp_path):
    for split, obs in {"train": [0, 1, 5, 6], "val": [0, 5, 6, 7]}.items():
        (tmp_path / "set" / split).mkdir(parents=True)
        frame = pd.DataFrame({"episode": 0, "obs": obs, "next_obs": np.add(obs, 1), "done": 0})
        frame["step"] = range(4)
        for name, rows in enumerate([frame[:2], frame[2:]]):
            rows.to_parquet(tmp_path / "set" / split / f"{name}.parquet")
    assert Imported(tmp_path / "set", tmp_path).lengths == [2, 2, 1, 3]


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
            info=[{"n": 1}, {}, {"m": [2]}, {}, {}],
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
    assert_equal(data.told, labels)
    assert (data.attrs["fps"], data.attrs["names"]) == (10, {"action": ["u", "v"]})
    pq.write_table(pq.read_table(exported).take([4, 3, 0]), tmp_path / "less.parquet")
    less = Imported(tmp_path / "less.parquet", tmp_path)
    assert (less["step"].tolist(), less.facts["task"]) == ([6, 5, 9], ["drop", "lift"])


def test_a_flipped_bit_in_an_export_is_refused(tmp_path, new):
    values, buffer = np.random.default_rng(0).integers(1 << 62, size=4), new()
    buffer.extend(obs=values, terminated=flags(4, 3))
    export_dataset(buffer, path := tmp_path / "a.parquet", format="parquet")
    data = bytearray(path.read_bytes())
    data[data.index(values.tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(DatasetError, match=r"damaged.*checksum"):
        Imported(path, tmp_path)


def test_an_export_keeps_what_is_incomplete_or_unlabelled(tmp_path):
    with ReplayBuffer(tmp_path / "store", output="numpy") as buffer:
        buffer.extend(obs=range(4), terminated=flags(4, 1), truncated=flags(4))
        buffer.store.interrupt()
        buffer.extend(obs=range(4, 7), terminated=flags(3), truncated=flags(3, 1))
        buffer.label([0, 2], success=[True, False], source_episode=[7, 3])
        export_dataset(buffer, tmp_path / "out.parquet", format="parquet")
    success = pq.read_table(tmp_path / "out.parquet")["success"].to_pylist()
    assert success == [True, True, False, False, None, None, None]
    data = Imported(tmp_path / "out.parquet", tmp_path)
    endings = ["terminated", "interrupted", "truncated", "interrupted"]
    assert (data.labels["ending"].tolist(), data.numbers[:2]) == (endings, [7, 3])
    assert data.labels["complete"].tolist() == [True, False, True, False]
    assert (data.where("truncated"), data.labels["success"].dtype) == ([5], bool)
    export_dataset(data.path, tmp_path / "again.parquet", format="parquet")
    assert pq.read_table(tmp_path / "again.parquet")["success"].to_pylist() == success


def test_an_end_flag_from_a_map_splits_the_export(tmp_path):
    with ReplayBuffer(tmp_path / "store", output="numpy") as buffer:
        buffer.extend(obs=range(5), terminated=flags(5, 4))
        buffer.label(0, task="lift")
        view = buffer.map(lambda rows: {**rows, "terminated": np.isin(rows["obs"], [1, 4])})
        export_dataset(view, tmp_path / "out.parquet", format="parquet")
    assert pq.read_table(tmp_path / "out.parquet")["step"].to_pylist() == [0, 1, 0, 1, 2]
    data = Imported(tmp_path / "out.parquet", tmp_path)
    assert (data.lengths, data.told) == ([2, 3], {"task": ["lift", "lift"]})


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


def test_ids_that_differ_only_as_text_are_refused_and_the_advice_works(tmp_path):
    text = "episode,obs,action\n1.1,0,0\n1.1,1,0\n1.10,2,0\n"
    (tmp_path / "points.csv").write_text(text)
    (tmp_path / "dashes.csv").write_text(text.replace(".", "-"))
    with pytest.raises(DatasetError, match=r"1\.1 and 1\.10 would be one episode"):
        import_dataset(tmp_path / "points.csv", tmp_path / "points").close()
    with import_dataset(tmp_path / "dashes.csv", tmp_path / "dashes") as buffer:
        assert buffer.episode_table()["length"].tolist() == [2, 1]
