"""Decodes the large values of a batch: each once, straight into its place, on several threads."""

from collections.abc import Sequence

from diskreplay.common.threads import DECODING, spread, threads_for
from diskreplay.common.types import Array
from diskreplay.fields.codec import Packed

Place = tuple[int, ...]


def unpack(fields: Sequence[Packed]) -> None:
    # Frames that start with the same packet are one job, since each is decoded from those before.
    jobs: dict[object, tuple[Packed, dict[Place, list[Array]]]] = {}
    size = 0
    for field in fields:
        for place, target in zip(field.places, field.targets, strict=True):
            if place[0]:
                kind = place[0], field.scheme, target.shape, target.dtype
                jobs.setdefault(kind, (field, {}))[1].setdefault(place, []).append(target)
        size += field.targets.nbytes

    def run(job: tuple[Packed, dict[Place, list[Array]]]) -> None:
        field, wanted = job
        for place in sorted(wanted):
            first, *others = wanted[place]
            field.unpack(place, first)
            for other in others:
                other[...] = first

    # Neighbours would wait for each other's page faults, so each thread starts far from the rest.
    threads, listed = threads_for(DECODING * size), list(jobs.values())
    share = -(-len(listed) // threads)
    spread(run, (job for start in range(share) for job in listed[start::share]), threads)
