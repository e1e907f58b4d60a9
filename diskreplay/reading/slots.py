"""The kernel that turns items' places in their episodes into the id of each slot."""

import numpy as np

from diskreplay.episodes.lookup import EPISODE_AT, REMAINING, STEP, STREAM_AT
from diskreplay.episodes.records import SIZE, TERMINATED, episode_at, id_at, stream_at
from diskreplay.reading.gather import AFTER, LAST, LOW
from diskreplay.storage.layout import MAX_IDS, SOURCE_SHIFT, Array
from diskreplay.storage.native import kernel

# The columns of `limits`, for each source: the rows that a transition uses after its own (or -1),
# and whether it needs one more for its `next_obs`.
AHEAD, FOLLOWS = range(2)


@kernel
def fill_slots(places: Array, ids: Array, offsets: Array, limits: Array, cross: bool) -> Array:
    """The `found` of `gather`, given `lookup.locate`'s `places` and each slot's offset.

    A slot outside the episode (with `cross`, the stream) has the nearest row.
    """
    found, own = np.empty((len(offsets) - LAST, len(ids)), np.int64), int(np.sum(offsets < 0))
    for item, id in enumerate(ids):
        oldest = newest = at = places[EPISODE_AT, item]
        step, low, last = places[STEP, item], 0, -1
        if cross:
            stream = stream_at(places[STREAM_AT, item])
            oldest, newest = stream.start, stream.stop - SIZE
        while step + offsets[0] < 0 and at > oldest and not episode_at(at - SIZE).dropped:
            at -= SIZE
            step += episode_at(at).length
        for slot, offset in enumerate(offsets):
            while step + offset >= episode_at(at).length and at < newest:
                if episode_at(at + SIZE).dropped:
                    break
                step -= episode_at(at).length
                at += SIZE
            length = episode_at(at).length
            low += step + offset < 0
            last += step + offset < length
            nearest = id_at(episode_at(at), min(max(step + offset, 0), length - 1))
            found[slot, item] = (id & -MAX_IDS) + nearest
        used, limit = last, limits[id >> SOURCE_SHIFT]
        if limit[AHEAD] >= 0:
            # Without `next_obs`, a final row that did not terminate only gives its `obs`.
            spare = limit[FOLLOWS] and episode_at(at).ending != TERMINATED
            used = own + max(min(places[REMAINING, item] - spare, limit[AHEAD]), 0)
        found[LOW, item], found[LAST, item], found[AFTER, item] = low, used, min(used + 1, last)
    return found
