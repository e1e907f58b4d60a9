import re
import shutil

import numpy as np
import pytest

from diskreplay import Field
from diskreplay.errors import NotLocalError
from diskreplay.report import play, write_report
from tests.inspection.graph_stores import with_graphs
from tests.inspection.stores import with_episodes, writer

MARKUP = '</script><img src=x onerror="document.title=1">{{7*7}}$\\x$'
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# From a copy, since Chromium logs advice if one canvas is read back often.
PIXEL = """canvas => {
    const copy = new OffscreenCanvas(1, 1).getContext("2d");
    copy.drawImage(canvas, -8, -8);
    return [...copy.getImageData(0, 0, 1, 1).data.slice(0, 3)];
}"""


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a store's report. It must log nothing, and fetch nothing but itself."""
    page, events, file = browser.new_page(), [], tmp_path / "report.html"
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(str(error)))
    page.on("request", lambda request: events.append(request.url))

    def visit(store):
        write_report(store, file)
        page.goto(file.as_uri())
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        return page

    yield visit
    page.close()
    assert [event for event in events if not event.startswith("data:")] == [file.as_uri()]


def page_of(store, tmp_path):
    write_report(store, tmp_path / "report.html")
    return (tmp_path / "report.html").read_text()


def test_frames_of_the_best_median_and_worst_episode_play(visit, tmp_path):
    with writer(tmp_path / "store") as buffer:
        for step in range(20):  # A frame's red is its stream, and its green its step.
            frames = np.zeros((3, 20, 30, 3), np.uint8)
            frames[..., 0], frames[..., 1] = np.array([50, 100, 150])[:, None, None], step
            done = [step == 19] * 3
            buffer.extend(obs=frames, reward=[2.0, 3.0, 1.0], truncated=done, stream=range(3))
    page = visit(tmp_path / "store")
    titles = page.locator(".episode h3").all_inner_texts()
    assert titles == ["Best: return 60", "Median: return 40", "Worst: return 20"]
    canvases = page.locator("canvas").all()
    assert [canvas.evaluate(PIXEL) for canvas in canvases] == [
        [red, 0, 0] for red in (100, 50, 150)
    ]
    film = page.locator(".film").first
    film.locator("input").fill("13")
    assert canvases[0].evaluate(PIXEL) == [100, 13, 0]
    film.locator("button").click()
    film.locator("output", has_text=re.compile("step (?!13)")).wait_for()
    film.locator("button").click()
    step = int(film.locator("output").inner_text().split()[1])
    assert canvases[0].evaluate(PIXEL) == [100, step, 0]


def test_each_layout_of_an_image_shows_its_newest_frame(visit, tmp_path):
    stack = np.arange(40, 80, 10, dtype=np.uint8)[:, None, None] + np.zeros((4, 20, 20), np.uint8)
    floats = np.zeros((3, 20, 20), np.float32)
    floats[0], floats[1] = 1, -1
    with writer(tmp_path / "store") as buffer:
        buffer.add(stack=stack, floats=floats, rgba=np.full((20, 20, 4), [90, 60, 50, 200], "u1"))
    pixels = [
        canvas.evaluate(PIXEL) for canvas in visit(tmp_path / "store").locator("canvas").all()
    ]
    assert pixels == [[70, 70, 70], [255, 0, 128], [90, 60, 50]]


def test_text_from_the_store_stays_text(visit, tmp_path):
    store = tmp_path / "<b>store"
    with writer(store) as buffer:
        buffer.extend({MARKUP: [np.nan, 1.0], f"{MARKUP}2": np.zeros((2, 16, 16), np.uint8)})
        buffer.attrs[MARKUP] = "<i>"
        buffer.label([0], **{f"{MARKUP}3": MARKUP})
        buffer.checkpoint(MARKUP)
    page = visit(store)
    assert page.title() == "<b>store · diskreplay"
    for section in ("findings", "showcase", "fields", "checkpoints", "attrs"):
        assert MARKUP in page.locator(f"#{section}").inner_text()
    assert page.locator("img[src=x], i").count() == 0


def test_a_labelled_robot_set_shows_its_tasks_and_the_joints_that_move(visit, tmp_path):
    joints, long = np.zeros((6, 20)), "Go on.\nThen stop. " * 300
    joints[:, [11, 17]] = np.arange(6)[:, None]
    with writer(tmp_path / "store", capacity=5) as buffer:
        done, stream = [False, False, False, False, True, False], [0, 1, 0, 1, 0, 1]
        rows = {"action": joints, "timestamp": np.arange(6.0), "note": [long] * 6}
        buffer.extend(rows, reward=np.ones(6), done=done, stream=stream)
        buffer.label([1, 2], task=[MARKUP, "stack"])
    page = visit(tmp_path / "store")
    assert page.locator("#labels td:first-child").all_inner_texts() == [MARKUP, "stack"]
    best, worst = page.locator(".episode").all_inner_texts()
    assert all(text in best for text in (MARKUP, "incomplete", "on.\nThen", "4,000 of 5,400"))
    assert all(text in worst for text in ("task: stack", "partly evicted"))
    assert page.locator("#showcase .key").all_inner_texts() == ["11", "17"]
    assert "the 2 of 20 dimensions" in page.locator("#showcase").inner_text()
    assert "timestamp" not in page.locator("#showcase").inner_text()


def test_graphs_are_drawn_faults_and_all(visit, tmp_path):
    page = visit(with_graphs(tmp_path / "store", faulty=True))
    assert page.locator(".graphs img").count() == 16
    assert "27 nodes, 11 edges" in page.locator(".graphs").last.inner_text()
    assert "plain.edge_index has indices out of range" in page.locator("#findings").inner_text()


def test_a_large_graph_says_how_much_of_it_is_drawn(tmp_path):
    geometric, torch = pytest.importorskip("torch_geometric.data"), pytest.importorskip("torch")
    chain, x = torch.arange(4999) + torch.tensor([[0], [1]]), torch.eye(2).repeat(2500, 1)
    with writer(tmp_path / "store") as buffer:
        buffer.add(obs=geometric.Data(x=x, edge_index=chain))
    page = page_of(tmp_path / "store", tmp_path)
    assert all(text in page for text in ("120 of 5,000 nodes", "119 of 4,999 edges", "x[1]"))


def test_noisy_frames_and_many_fields_stay_under_ten_megabytes(tmp_path):
    rng = np.random.default_rng(0)
    rows = {f"camera{n}": rng.integers(0, 256, (300, 128, 128, 3), np.uint8) for n in range(2)}
    rows |= {f"signal{n}": rng.normal(size=(300, 8)) for n in range(6)}
    rows |= {f"{'<' * 50}{n}": np.full(300, np.nan) for n in range(40)}
    with writer(tmp_path / "store") as buffer:
        buffer.extend(rows, done=np.arange(300) % 100 == 99)
        buffer.attrs["large"] = "<" * 500_000
    page = page_of(tmp_path / "store", tmp_path)
    assert page.count('class="film"') == 6
    assert "as JPEG" in page
    assert len(page.encode()) < 10_000_000


@pytest.mark.filterwarnings("error")
def test_awkward_values_are_plotted_without_complaint(tmp_path):
    with writer(tmp_path / "store", fields={"ragged": Field("int8", (None,))}) as buffer:
        buffer.extend(
            reward=np.array([1e308, -1e308, np.nan, 1e308]),
            tiny=np.array([0, 5e-324, 0, 0]),
            large=2**62 + np.arange(4),
            wave=np.ones((4, 5)) * 1j,
            blank=np.full((4, 16, 16), np.nan),
            empty=np.zeros((4, 0)),
            ragged=[[]] * 4,
            done=[True] * 4,
        )
    assert "Best: return 1e+308" in page_of(tmp_path / "store", tmp_path)


def test_a_report_replaces_an_earlier_one_and_needs_no_rows(tmp_path):
    assert "Step by step" in page_of(with_episodes(tmp_path / "store", [3]), tmp_path)
    with writer(tmp_path / "store") as buffer:
        buffer.clear()
    writer(tmp_path / "new").close()
    for name in ("store", "new"):
        assert "Step by step" not in page_of(tmp_path / name, tmp_path)


def test_a_report_is_not_written_to_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(store := with_episodes(tmp_path, [3]))
    with pytest.raises(NotLocalError):
        write_report(store, "s3://bucket/page.html")
    assert not (store / "s3:").exists()


def test_every_camera_plays_or_is_named(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (2, 16, 16), np.uint8)
    with writer(tmp_path / "store") as buffer:
        buffer.extend({f"camera{n}": frames for n in range(10)})
    page = page_of(tmp_path / "store", tmp_path)
    assert page.count('class="film"') == 8
    assert "Not shown: camera8, camera9." in page


def in_a_notebook(browser, value):
    """A page with what IPython would display."""
    formats, _ = pytest.importorskip("IPython.core.formatters").DisplayFormatter().format(value)
    page = browser.new_page()
    page.set_content(formats["text/html"])
    return page


def test_a_notebook_shows_a_summary_of_a_buffer(browser, tmp_path):
    with writer(tmp_path, 2000) as buffer:
        buffer.extend({MARKUP: np.zeros((1200, 2), np.float32)}, done=np.arange(1200) == 5)
        buffer.attrs["note"] = "<i>"
        page = in_a_notebook(browser, buffer)
    assert "rows 1,200 · episodes 2 · capacity 2,000" in page.inner_text("p")
    assert page.locator("td").all_inner_texts()[:2] == [MARKUP, "float32[2]"]
    assert page.locator("img, i").count() == 0
    assert buffer._repr_html_() is None


def test_a_notebook_plays_an_episode_with_its_cameras_in_step(browser, tmp_path):
    steps = np.arange(40).repeat(2)[:, None, None] + np.zeros((80, 20, 20), np.uint8)
    with writer(tmp_path) as buffer:
        rows = {"front": (steps + 100).astype("u1"), MARKUP: (steps + 200).astype("u1")}
        buffer.extend(rows, action=steps[:, 0, :2], stream=[0, 1] * 40)
        buffer.label([1], task=MARKUP)
        buffer.attrs.update(fps=50, names={"action": ["<i>", "grip"]})
        frame = in_a_notebook(browser, play(buffer, 7)).frame_locator("iframe")
        with pytest.raises(LookupError, match="no such row"):
            play(buffer, 80)
    assert frame.locator(".episode h3").inner_text() == "Episode 1"
    assert MARKUP in frame.locator(".episode").inner_text()
    assert frame.locator(".key").all_inner_texts() == ["<i>", "grip"]
    assert frame.locator(".film img:visible").count() == 0
    frame.locator("input").fill("13")
    assert [c.evaluate(PIXEL)[0] for c in frame.locator("canvas").all()] == [113, 213]
    frame.locator("button").click()
    frame.locator("output", has_text=re.compile("step (?!13)")).wait_for()
