"""The manual's examples run, its links lead somewhere, and its reference is current."""

import re
from importlib.util import find_spec
from itertools import takewhile

import gymnasium
import pytest

import diskreplay
from diskreplay import ReplayBuffer, errors
from diskreplay.gym import RecordVector
from tests.helpers import ROOT, python_blocks, run_python
from tools import reference

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Other tests run the code of format.md and inspecting.md.
RUNNABLE = ["using", "sampling", "loading", "graphs", "resuming", "integrations", "trainers"]
RUNNABLE += ["curating", "images", "datasets", "mirrors", "mixing"]
RECIPES = python_blocks("docs/recipes.md")
RUN_EACH = """
import os, runpy, sys
for script in sys.argv[1:]:
    os.chdir(os.path.dirname(script))
    runpy.run_path(script)
"""


def test_the_examples_run(tmp_path):
    # Each recipe stands alone; other pages run as a whole.
    examples = {f"recipe-{number}": [block] for number, block in enumerate(RECIPES)}
    examples |= {name: python_blocks(f"docs/{name}.md") for name in RUNNABLE}
    readme = python_blocks("README.md")
    examples["readme"] = [readme[0], *readme]  # It may be run again, as a notebook's cell.
    scripts = []
    for name, blocks in examples.items():
        (tmp_path / name).mkdir()
        scripts.append(tmp_path / name / "example.py")
        if not find_spec("torchrl"):  # As in `make test-oldest`. Its examples end their page.
            blocks = list(takewhile(lambda block: "torchrl" not in block, blocks))
        scripts[-1].write_text("\n".join(blocks))
    # One process, since imports take most of the time.
    run_python("-c", RUN_EACH, *scripts, timeout=900)
    for script in scripts:
        assert list(script.parent.glob("*.replay/state")), script


def recipe(word):
    (block,) = [block for block in RECIPES if word in block]
    return block


def test_the_ppo_recipe_stops_advantages_at_ends_and_bootstraps_at_time_limits(new):
    names, buffer = {}, new(output="torch")
    exec(recipe("ppo.replay").partition("\nwith ")[0], names)
    envs = RecordVector(gymnasium.make_vec("CartPole-v1", 3, max_episode_steps=16), buffer)
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(2):  # The second rollout starts within episodes.
        buffer.clear()
        for _ in range(60):
            envs.step(envs.action_space.sample())
    names["write_advantages"](buffer)

    rows, later = buffer[:], [0.0] * 3
    assert (rows["terminated"] & ~rows["truncated"]).any()
    assert (rows["truncated"] & ~rows["terminated"]).any()
    for at, stream in reversed(list(enumerate(buffer.locate(rows.ids)["stream"]))):
        row = buffer[at]
        value, after = (names["critic"](row[key]).item() for key in ("obs", "next_obs"))
        error = 1 + (0 if row["terminated"] else 0.99 * after) - value
        has_ended = row["terminated"] or row["truncated"]
        later[stream] = error + (0 if has_ended else 0.99 * 0.95 * later[stream])
        assert float(row["advantage"]) == pytest.approx(later[stream], abs=1e-4)


@pytest.mark.filterwarnings("ignore:stacking-")
def test_the_robot_recipe_keeps_no_bad_take_that_was_cut_off(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = recipe("stacking.replay")
    with pytest.raises(KeyboardInterrupt):
        exec(program.replace("buffer.drop_episodes([row])", "raise KeyboardInterrupt"), {})
    exec(program, {})
    with ReplayBuffer("stacking.replay", mode="r") as buffer:
        takes = buffer.episode_table()
    assert takes["id"].tolist() == [0, 60, 120] and takes["length"].tolist() == [30] * 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_has_a_docstring_and_the_reference_is_current():
    assert reference.page() == reference.PAGE.read_text(), "run `make reference`"


def test_every_public_name_and_error_is_importable_from_the_top():
    wanted = {"View", "Loader", *(name for name in vars(errors) if name.endswith("Error"))}
    assert wanted <= set(diskreplay.__all__)
    for name in diskreplay.__all__:
        assert getattr(diskreplay, name).__name__ == name
