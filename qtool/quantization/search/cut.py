"""The best of all ways to make a row of yes-or-no choices that depend on each other in pairs."""

from collections import deque
from collections.abc import Iterable, Sequence


def cheapest_set(gains: Sequence[float], links: Iterable[tuple[int, int, float]]) -> set[int]:
    """The smallest set whose `gains`, less the links that leave it, are greatest.

    A link (a, b, cost) is paid if a is in the set and b is not. This is a minimum cut: gains flow
    along the links to losses, and whatever is left over marks the set.
    """
    spare = list(gains)
    room: list[dict[int, float]] = [{} for _ in spare]
    for first, second, cost in links:
        room[first][second] = room[first].get(second, 0) + cost
        room[second].setdefault(first, 0)
    chosen: set[int] = set()
    for start in range(len(spare)):
        while spare[start] > 0 and start not in chosen:
            parents, end = _nearest_loss(start, spare, room, chosen)
            if end is None:
                chosen.update(parents)
                break
            path, place = [], end
            while place != start:
                path.append((parents[place], place))
                place = parents[place]
            flow = min(spare[start], -spare[end], *(room[a][b] for a, b in path))
            spare[start], spare[end] = spare[start] - flow, spare[end] + flow
            for a, b in path:
                room[a][b], room[b][a] = room[a][b] - flow, room[b][a] + flow
    return chosen


def _nearest_loss(
    start: int, spare: list[float], room: list[dict[int, float]], chosen: set[int]
) -> tuple[dict[int, int], int | None]:
    """No loss can be reached from those that are `chosen`, so the search leaves them out."""
    parents, pending = {start: start}, deque([start])
    while pending:
        place = pending.popleft()
        for other, left in room[place].items():
            if left > 0 and other not in parents and other not in chosen:
                parents[other] = place
                if spare[other] < 0:
                    return parents, other
                pending.append(other)
    return parents, None
