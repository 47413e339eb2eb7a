"""The one graph walk."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item", bound=Hashable)


def walk(starts: Iterable[_Item], step: Callable[[_Item], Iterable[_Item]]) -> Iterator[_Item]:
    """Yield `starts` and all that `step` leads to from them, each once and the nearest first.

    `step` is called for an item only after it has been yielded, so a caller may stop early.
    """
    pending = list(dict.fromkeys(starts))
    seen = set(pending)
    for item in pending:
        yield item
        for following in step(item):
            if following not in seen:
                seen.add(following)
                pending.append(following)
