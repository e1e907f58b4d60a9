import re
import shutil
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from diskreplay import Field, ReplayBuffer
from tests.helpers import PATIENCE
from tests.inspection.graph_stores import with_graphs
from tests.inspection.stores import writer
from tests.report.test_report import MARKUP, PIXEL, browser  # noqa: F401 (a fixture)
from tests.storage.stores import wait_until
from tests.viewer.conftest import take

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=1000 * PATIENCE)
HAS_LINE = """(values) => Bokeh.documents.some((own) =>
    own.roots()[0].renderers[0].data_source.data.y.some((line) => `${line}` === `${values}`))"""


@pytest.fixture
def visit(browser, serve):  # noqa: F811
    """Opens a store's page. It must raise nothing, and fetch nothing from elsewhere."""
    page, errors, urls, addresses = (
        browser.new_page(viewport={"width": 1366, "height": 768}),
        [],
        [],
        [],
    )
    page.set_default_timeout(1000 * PATIENCE)
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: "Security" in message.text and errors.append(message.text))
    page.on("request", lambda request: urls.append(request.url))

    def visit(path, refusal="", check=False):
        if not check:  # It would start a process.
            page.route("**/api/check", lambda route: route.abort())
        addresses.append(serve(path, refusal).address)
        page.goto(addresses[-1])
        return page

    yield visit
    page.close()
    assert not errors
    assert all(url.startswith(("data:", *addresses)) for url in urls)


def shows(page, number, step):
    """Every part of the player is at this step of this take."""
    expect(page.locator("#texts bdi")).to_have_text(f"take {number}, step {step}")
    colour = [40 + 50 * number, step, 0]
    assert [image.evaluate(PIXEL) for image in page.locator("#pictures img").all()] == [
        colour,
        colour[::-1],
    ]
    expect(page.locator(":is([title=arm_0], [title='0']) output")).to_have_text(str(step))
    expect(page.locator("#step")).to_contain_text(f"step {step}")


def lists(page, *ids):
    expect(page.locator("#table td:first-child")).to_have_text([str(id) for id in ids])


@contextmanager
def held(page, name):
    """The page's next call of this name, made within the block, is answered only at its end."""
    routes = []
    page.route(f"**/api/{name}", lambda route: routes.append(route), times=1)
    yield lambda: wait_until(lambda: page.title() and routes)  # Playwright listens only in a call.
    with page.expect_event("requestfinished", lambda request: request == routes[0].request):
        routes[0].continue_()


def test_an_episode_plays_scrubs_and_reopens_in_step(visit, robot):
    page = visit(robot, "just looking")
    shows(page, 0, 0)
    expect(page.locator("#mode")).to_have_text("Read-only: just looking")
    expect(page.locator("#drop")).to_be_hidden()
    for key in ("ArrowRight", "Shift+ArrowRight", "ArrowRight", "ArrowLeft"):
        page.keyboard.press(key)
    shows(page, 0, 11)
    box = page.locator(".legend input:checked").first.element_handle()
    box.press("Space")
    assert (box.is_checked(), page.locator("#play").text_content()) == (False, "Play")
    box.press("Space")
    page.keyboard.press("Escape")
    page.keyboard.press("Space")
    shows(page, 0, 19)
    expect(page.locator("#play")).to_have_text("Play")
    page.keyboard.press("ArrowDown")
    shows(page, 1, 0)
    page.wait_for_function(HAS_LINE, arg=list(range(30)))  # The charts follow a moment later.
    chart = page.locator(".signal .frame").first
    chart.click(position={"x": chart.bounding_box()["width"] * 20 / 29, "y": 20})
    shows(page, 1, 20)
    page.locator("#scrub").fill("13")
    shows(page, 1, 13)
    page.get_by_label("Dimensions of obs/state").fill("hand_5, 0")
    expect(page.locator(".signal").first.locator("label:has(:checked)")).to_have_text(
        ["arm_013", "hand_524"]
    )
    page.wait_for_function(HAS_LINE, arg=list(range(11, 41)))

    page.locator("#table th", has_text="return").get_by_role("button").click()
    lists(page, 20, 0, 60, 50)
    page.locator("#add-filter").click()
    page.get_by_label("Column", exact=True).select_option("label:task")
    page.get_by_label("Value").fill("place")
    page.keyboard.press("Enter")
    lists(page, 20, 60)
    page.wait_for_url(re.compile("episode=20&step=13&where"))
    page.reload()
    shows(page, 1, 13)
    lists(page, 20, 60)
    page.goto(page.url.split("#")[0] + "#episode=55")
    shows(page, 2, 5)
    page.goto(page.url.split("#")[0] + "#episode=100")
    expect(page.locator("#no-episode")).to_contain_text("row 100 is not in the store")
    lists(page, 0, 20, 50, 60)
    plot = page.locator("#plot .frame")  # Episode 50 has the highest return.

    def click_opens_it():  # Not before the dots are drawn.
        plot.click(position={"x": plot.bounding_box()["width"] / 2, "y": 7})
        return page.locator("#name").text_content() == "Episode 50"

    wait_until(click_opens_it)
    shows(page, 2, 0)
    page.goto(page.url.split("#")[0] + "#show=clean")
    expect(page.locator("#no-rows")).to_contain_text("needs the check")
    lists(page)


def test_a_fault_leads_to_its_frame_and_the_take_is_dropped_and_brought_back(visit, robot):
    page, reader = visit(robot, check=True), ReplayBuffer(robot, mode="r")
    finding = page.locator(".finding", has_text="non_finite: obs/state")
    finding.wait_for()
    page.locator("#pictures figure").first.click()
    page.locator("#speed").select_option("0.25")
    page.keyboard.press("Space")
    page.wait_for_url(re.compile("step=[1-9]"))
    finding.click()
    shows(page, 1, 7)
    expect(page.locator("#play")).to_have_text("Play")
    expect(page.locator(".alone")).to_have_count(0)
    lists(page, 20)
    expect(page.locator("#faults")).to_contain_text("non_finite: obs/state · steps 7–9")  # noqa: RUF001
    expect(page.locator(".faulty label:has(:checked)")).to_have_text(["hand_4nan"])
    page.locator("#show").select_option("all")
    shows(page, 0, 0)
    page.keyboard.press("ArrowDown")
    shows(page, 1, 0)
    page.keyboard.press("f")
    shows(page, 1, 7)

    page.keyboard.press("x")
    shows(page, 2, 0)
    lists(page, 0, 50, 60)
    assert len(reader) == 70
    page.keyboard.press("l")
    page.keyboard.type("good\n")
    expect(page.locator("#labels button")).to_have_text("✓ good")
    assert reader.episode_table()["good"].tolist() == [False, True, False]
    page.keyboard.press("1")
    expect(page.locator("#labels button")).to_have_text("✗ good")
    page.keyboard.press("u")
    expect(page.locator("#labels button")).to_have_text("✓ good")

    page.locator("#show").select_option("dropped")
    shows(page, 1, 0)
    page.get_by_role("button", name="Restore", exact=True).click()
    expect(page.locator("#no-rows")).to_have_text("No episode passes the filters.")
    assert reader.episode_table()["good"].tolist() == [False, False, True, False]

    page.locator("#show").select_option("all")
    lists(page, 0, 20, 50, 60)
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Drop all").click()
    lists(page)
    assert len(reader) == 0
    page.get_by_role("button", name="Undo").click()
    lists(page, 0, 20, 50, 60)
    assert len(reader) == 100


def test_dropping_the_failures_spares_the_episodes_that_nobody_judged(visit, robot):
    with writer(robot) as buffer:
        buffer.label([0, 20], good=[True, False])
    page = visit(robot)
    expect(page.locator("#table td:nth-child(6)")).to_have_text(["✓", "✗", "", ""])

    def ask(test, value):
        page.locator("#add-filter").click()
        page.get_by_label("Column", exact=True).select_option("label:good")
        page.get_by_label("Test").select_option(test)
        page.get_by_label("Value").fill(value)
        page.keyboard.press("Enter")

    ask("is unset", "")
    lists(page, 50, 60)
    page.locator("#filters button").click()
    ask("=", "false")
    lists(page, 20)
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_role("button", name="Drop all").click()
    lists(page)
    assert ReplayBuffer(robot, mode="r").episode_table()["id"].tolist() == [0, 50, 60]


def test_a_slow_undo_does_not_leave_an_episode_that_was_opened_meanwhile(visit, robot):
    page = visit(robot)
    shows(page, 0, 0)
    page.keyboard.press("l")
    page.keyboard.type("good\n")
    expect(page.locator("#labels button")).to_have_text("✓ good")
    with held(page, "undo") as wait_for_call:
        page.keyboard.press("u")
        wait_for_call()
        page.keyboard.press("ArrowDown")
        shows(page, 1, 0)
        page.keyboard.press("1")  # It waits for the undo to end.
    expect(page.locator("#toast")).to_have_text("Labelled episode 20 good = true")
    shows(page, 1, 0)


def test_an_address_counts_though_the_page_writes_its_own_just_after(visit, robot):
    shows(page := visit(robot), 0, 0)
    page.evaluate("location.hash = 'episode=20'; history.replaceState(null, '', '#episode=0')")
    shows(page, 1, 0)


def test_typed_text_never_runs_as_keys_and_is_not_lost(visit, robot):
    page, reader = visit(robot), ReplayBuffer(robot, mode="r")
    shows(page, 0, 0)
    with held(page, "drop") as wait_for_call:
        page.get_by_role("button", name="Drop", exact=True).click()
        wait_for_call()
        page.keyboard.type("lreason=uns")
    shows(page, 1, 0)
    page.keyboard.type("table\n")
    expect(page.locator("#toast")).to_contain_text("episode 20 opened as you typed")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Drop", exact=True).click()
    shows(page, 2, 0)
    page.keyboard.press("Enter")
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    page.go_back()
    expect(page.locator("#name")).to_have_text("Episode 20, dropped")
    page.keyboard.type("lux=1 x\n")
    expect(page.locator("#toast")).to_contain_text("episode 20 is dropped")
    page.goto(page.url.split("#")[0] + "#episode=100&sort=gone")
    expect(page.locator("#no-episode")).to_contain_text("not in the store")
    lists(page, 50, 60)
    assert not {"reason", "ux"} & set(reader.episode_table())
    page.keyboard.type("ouxu")  # O is for a box that is out of sight.
    page.get_by_role("button", name="Undo").click()
    shows(page, 1, 0)
    lists(page, 20, 50, 60)
    expect(page.get_by_label("Label", exact=True)).to_have_value("ux=1 x")


def test_ranges_are_annotated_by_keys_and_by_mouse_changed_and_undone(visit, robot):
    with writer(robot) as buffer:
        buffer.checkpoint("raw")
    page, reader = visit(robot), ReplayBuffer(robot, mode="r")
    page.set_viewport_size({"width": 960, "height": 700})
    shows(page, 0, 0)
    expect(page.locator("#pictures")).to_be_in_viewport(ratio=1)
    expect(page.locator("#counts td")).to_have_text(["pick", "2", "25", "place", "2", "-5"])

    def has(*values):
        expect(page.locator(".band")).to_have_text([own for own in dict.fromkeys(values) if own])
        wait_until(lambda: list(reader[:20]["subtask"]) == list(values))

    for key in ("ArrowRight", "i", "ArrowRight", "ArrowRight", "o"):
        page.keyboard.press(key)
    page.keyboard.type("lift up\n")
    has("", *["lift up"] * 3, *[""] * 16)
    lane = page.locator("#lanes").bounding_box()
    for step, act in ((15, page.mouse.down), (10, page.mouse.up)):
        page.mouse.move(lane["x"] + lane["width"] * step / 19, lane["y"] + 10, steps=2)
        act()
    page.locator("#pictures figure").first.dblclick()  # The range still waits for its text.
    page.keyboard.type("put\n")
    has("", *["lift up"] * 3, *[""] * 6, *["put"] * 6, *[""] * 4)
    page.locator(".band").last.click()
    page.keyboard.type("fix")
    page.get_by_label("Last step").fill("11")
    page.keyboard.press("Enter")
    has("", *["lift up"] * 3, *[""] * 6, *["fix"] * 2, *[""] * 8)
    expect(page.locator("#version")).to_have_text(f"version {reader.version}")
    page.keyboard.type("uuu")
    wait_until(lambda: page.title() and "subtask" not in reader.schema)
    expect(page.locator(".band")).to_have_count(0)
    page.get_by_label("Checkpoint").select_option("raw")
    expect(page.locator("#mode")).to_have_text("Read-only: this is a checkpoint")
    shows(page, 0, 10)


def test_o_alone_writes_over_no_band_that_is_on_its_way_and_a_refused_range_stays(visit, robot):
    page = visit(robot)
    shows(page, 0, 0)
    with held(page, "annotate") as wait_for_call:
        for step, text in (("4", "reach"), ("9", "grasp")):
            page.locator("#scrub").fill(step)
            page.keyboard.type(f"o{text}\n")
        wait_for_call()
    expect(page.locator(".band")).to_have_text(["reach", "grasp"])
    with held(page, "bands") as wait_for_call:
        page.reload()
        wait_for_call()
        page.locator("#scrub").fill("15")
        page.keyboard.type("olift")
    page.get_by_label("Text field").fill("reward")
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_contain_text("does not hold text")
    page.get_by_label("Text field").fill("subtask")
    page.keyboard.press("Enter")
    expect(page.locator(".band")).to_have_count(3)
    texts = ["reach"] * 5 + ["grasp"] * 5 + [""] * 5 + ["lift"]
    assert list(ReplayBuffer(robot, mode="r")[:16]["subtask"]) == texts


def test_a_band_that_is_only_moved_keeps_its_line_breaks(visit, robot):
    with writer(robot) as buffer:
        buffer.add_field("subtask", Field("str"), fill="")
        buffer.write([0], subtask=["a\nb "])
    page, reader = visit(robot), ReplayBuffer(robot, mode="r")
    page.locator(".band").click()
    page.get_by_label("Last step").fill("1")
    page.keyboard.press("Enter")
    expect(page.locator("#toast")).to_contain_text("Annotated")
    assert list(reader[:3]["subtask"]) == ["a\nb ", "a\nb ", ""]


def test_a_list_that_is_asked_for_again_opens_an_episode_of_its_own(visit, robot):
    with ReplayBuffer(robot) as buffer:
        buffer.drop_episodes([50])
    page = visit(robot)
    shows(page, 0, 0)
    with ExitStack() as later, held(page, "episodes") as wait_for_call:
        page.locator("#show").select_option("dropped")
        wait_for_call()
        wait_for_call = later.enter_context(held(page, "episodes"))
        page.locator("#table th", has_text="return").get_by_role("button").click()
        wait_for_call()
    lists(page, 50)
    shows(page, 2, 0)


def test_it_follows_a_writer_from_an_empty_store_round_the_ring(visit, tmp_path):
    with writer(tmp_path / "run", 50) as buffer:
        page = visit(tmp_path / "run")
        expect(page.locator("#no-rows")).to_have_text("The store has no episodes yet.")
        expect(page.locator("#mode")).to_have_text("Read-only: another process is writing")
        buffer.extend(take(0, 30))
        shows(page, 0, 0)
        page.locator("#scrub").fill("25")
        buffer.extend(take(1, 30))
        expect(page.locator("#name")).to_have_text("Episode 10")
        expect(page.locator("#step")).to_have_text("step 15")
        expect(page.locator("#texts bdi")).to_have_text("take 0, step 25")
        page.locator("#follow").check()
        shows(page, 1, 29)
        buffer.extend(take(2, 8) | {"terminated": [False] * 8})
        shows(page, 2, 7)
        buffer.extend(take(2, 2))
        expect(page.locator("#plotted")).to_have_value("return")
    expect(page.locator("#drop")).to_be_visible()
    page.route("**/api/state", lambda route: route.abort())
    expect(page.locator("#trouble")).to_contain_text("The viewer does not answer")
    expect(page.locator("#mode")).to_contain_text("nothing can be changed")


def test_it_says_that_a_store_was_deleted_and_opens_the_one_made_in_its_place(visit, robot):
    page = visit(robot)
    page.wait_for_function(HAS_LINE, arg=list(range(20)))
    shutil.rmtree(robot)
    expect(page.locator("#trouble")).to_contain_text("robot was deleted or moved")
    with writer(robot) as buffer:
        expect(page.locator("#replaced")).to_contain_text("The store was replaced")
        expect(page.locator("#no-rows")).to_have_text("The store has no episodes yet.")
        expect(page.locator("#trouble")).to_be_hidden()
        rows = take(2, 20)
        rows["obs"]["state"][:, 1] += 99
        buffer.extend(rows)
        buffer.extend(take(3, 5))
    shows(page, 2, 0)  # It has the ids of the episode that was shown before.
    page.wait_for_function(HAS_LINE, arg=list(range(100, 120)))
    lists(page, 0, 20)
    page.get_by_role("button", name="Close").click()
    expect(page.locator("#replaced")).to_be_hidden()
    page.get_by_role("button", name="Drop", exact=True).click()
    lists(page, 20)


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
def test_text_stays_text_and_awkward_values_are_shown(visit, tmp_path):
    fields = {"ragged": Field("int8", (None,)), "info": Field("json")}
    with writer(tmp_path / "<b>store", fields=fields) as buffer:
        buffer.extend(
            {MARKUP: np.full((2, 2), np.nan), f"{MARKUP}2": np.full((2, 16, 16), np.nan)},
            text=[MARKUP] * 2,
            info=[{"<i>": 1}] * 2,
            ragged=[[1, 2], []],
            wave=[1j, 2j],
            empty=np.zeros((2, 0)),
            reward=np.array([1e308, 1e308]),
            clock=np.array([1.7e9 + 0.05, 1.7e9 + 0.1]),
            tiny=np.array([1.0, 1 + 2e-16]),
            wide=np.array([-1e300, 1e-300]),
        )
        buffer.label([0], **{MARKUP: MARKUP, "__proto__": True})
        buffer.attrs["names"] = {MARKUP: [MARKUP, "<i>"]}
    page = visit(tmp_path / "<b>store")
    expect(page.locator("#texts bdi")).to_have_text([MARKUP, '{"<i>": 1}', "[1 2]", "1j"])
    assert page.title() == "<b>store · diskreplay"
    expect(page.locator("#counts tbody")).to_have_count(2)
    for part in ("#table thead", "#table tbody", "#counts", "#labels", "#pictures", "#signals"):
        assert MARKUP in page.locator(part).text_content()
    expect(page.locator("#facts")).to_contain_text("return inf")
    for signal in page.locator(".signal").all():
        signal.scroll_into_view_if_needed()
        expect(signal.locator("canvas").first).to_be_visible()
        expect(signal.locator(".notice")).to_be_hidden()
    assert "1,700,000,000.05" in page.locator("#signals").text_content()
    assert page.locator("img[src=x], i").count() == 0
    ticks = "Bokeh.documents[0].roots()[0].left[0].formatter.doFormat([1.7e9, 1.7e9 + 0.5])"
    assert page.evaluate(ticks) == ["1.7B", "+0.5"]


def test_graphs_follow_the_step(visit, tmp_path):
    page = visit(with_graphs(tmp_path / "store", faulty=True))
    drawing = page.locator("#pictures .graph img").first
    before = drawing.get_attribute("src")
    page.keyboard.press("End")
    expect(drawing).not_to_have_attribute("src", before)
    assert drawing.evaluate("image => image.naturalWidth > 0")
