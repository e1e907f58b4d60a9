"""One episode, played in a notebook."""

import operator
from dataclasses import dataclass, field
from html import escape

from diskreplay.inspection.episode_table import EpisodeTable, episode_of
from diskreplay.inspection.opening import Inspected, snapshot_of
from diskreplay.report.episodes import side_by_side
from diskreplay.report.page import render

_COLUMNS = 3
_HEADER_PIXELS, _TEXT_PIXELS, _CONTROL_PIXELS, _FILM_PIXELS, _STRIP_PIXELS = 90, 20, 45, 280, 175


@dataclass(frozen=True)
class Player:
    """What `play` returns. A notebook shows it when it ends a cell.

    Attributes:
        html: A whole page, which needs no network.
        height: That of the page in the notebook, in pixels.
    """

    html: str = field(repr=False)
    height: int

    def _repr_html_(self) -> str:
        # In a frame, its script runs in any notebook, and neither page's style leaks.
        return (
            f'<iframe srcdoc="{escape(self.html)}" sandbox="allow-scripts" title="An episode" '
            f'style="width: 100%; height: {self.height}px; border: 0"></iframe>'
        )


def play(source: Inspected, id: int) -> Player:
    """Show one episode in a notebook, with its cameras playing together and its signals plotted.

    Args:
        source: A store's folder, an open buffer, or a dataset that `import_dataset` reads.
        id: The id of any row in the episode.

    Returns:
        An object that a notebook shows. Its `html` is a whole page, to save or to embed.

    Raises:
        LookupError: There is no such row.
    """
    with snapshot_of(source, False) as snapshot:
        head, table = episode_of(snapshot, operator.index(id)), EpisodeTable.of(snapshot)
        shown = side_by_side(snapshot, table, {"Episode": int(table["id"].searchsorted(head))})
    (episode,) = shown["episodes"]
    films, strips = (-(-len(shown[part]) // _COLUMNS) for part in ("films", "strips"))
    height = _HEADER_PIXELS + _CONTROL_PIXELS * bool(films) + _FILM_PIXELS * films
    height += _TEXT_PIXELS * min(len(episode["texts"]), 12)
    page = render("episode.html", shown=shown, episode=episode)
    return Player(page, height + _STRIP_PIXELS * strips)
