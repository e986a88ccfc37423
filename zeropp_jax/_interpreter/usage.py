"""How a function uses each parameter."""

import collections
import dataclasses
from collections.abc import Sequence

# Dimensions of a leaf. `None` stands for one that is not the leaf's own, such as a reshape makes.
Cuts = frozenset[int | None]


@dataclasses.dataclass(frozen=True)
class Source:
    """A leaf, or the part of it that indexing and scans have picked.

    Attributes:
      leaf: The leaf's position among the parameters.
      picks: For each dimension of the leaf that is gone, the entry, or those it may be.
      site: Tells apart the operations that picked.
      depth: How many loops enclose the last of them.
      repeats: Whether a pick runs again: in a loop that does not advance it, or under `remat`.
      in_loop: Whether it is a loop that repeats it.
      scanned: Whether the last pick is a scan's.
    """

    leaf: int
    picks: frozenset[tuple[int, int | range]] = frozenset()
    site: object = None
    depth: int = 0
    repeats: bool = False
    in_loop: bool = False
    scanned: bool = False

    @property
    def stack(self) -> tuple[int, ...]:
        return tuple(sorted(dim for dim, _ in self.picks))


@dataclasses.dataclass(frozen=True)
class Fetch:
    """A use for which a source is gathered.

    Attributes:
      source: The weight.
      depth: How many loops enclose it.
      cuts: The dimensions along which masks, slices and look-ups may leave out entries.
      elementwise: Whether the batch decides for each element if it gets a gradient.
      stop: Numbers, in their order, the operations of the outermost scope that contain uses.
    """

    source: Source
    depth: int
    cuts: Cuts = frozenset()
    elementwise: bool = False
    stop: int = 0


@dataclasses.dataclass(frozen=True)
class Fallback:
    """A use of a source that is left to XLA.

    Attributes:
      source: The weight.
      operation: The primitive's name.
      location: The line of the user's code that it came from.
      gathered: Whether the hops at least bring the weight.
    """

    source: Source
    operation: str
    location: str
    gathered: bool

    def __str__(self) -> str:
        return f"{self.operation} at {self.location}" if self.location else self.operation


@dataclasses.dataclass(frozen=True)
class Usage:
    """All uses of one leaf, summed up.

    Attributes:
      fetched: Whether it is gathered for any use.
      stack: The dimensions that number its layers.
      irregular: Whether its uses disagree on those.
      reused: Whether the same elements are used more than once.
      recurrent: Whether they are used at every turn of a loop.
      early: Whether fetching after each pick would fetch the same layer more than once.
      scanned: Whether a scan brings each layer to its uses.
      masked: Whether masks or slices leave out elements that fill no row and no column.
      elementwise: Whether such elements also depend on the batch.
      stop: That of its first fetch.
      fallbacks: The uses that are left to XLA.
    """

    fetched: bool
    stack: tuple[int, ...]
    irregular: bool
    reused: bool
    recurrent: bool
    early: bool
    scanned: bool
    masked: bool
    elementwise: bool
    stop: int
    fallbacks: tuple[Fallback, ...]


def summarize(uses: Sequence[Fetch | Fallback], leaves: int) -> list[Usage]:
    by_leaf: list[list[Fetch | Fallback]] = [[] for _ in range(leaves)]
    for use in uses:
        by_leaf[use.source.leaf].append(use)
    return [_summarize_leaf(leaf_uses) for leaf_uses in by_leaf]


def is_scattered(cuts: Cuts) -> bool:
    """Whether what they leave out may be other than whole rows or columns."""
    return len(cuts) > 1 or None in cuts


def _summarize_leaf(uses: Sequence[Fetch | Fallback]) -> Usage:
    fetches = [use for use in uses if isinstance(use, Fetch)]
    stacks = {use.source.stack for use in fetches or uses}
    sites = collections.defaultdict(list)
    for fetch in fetches:
        sites[fetch.source.picks].append(fetch.source.site)
    reused = len(sites) < len(fetches) or any(fetch.source.in_loop for fetch in fetches)
    cuts = {fetch.cuts.union(fetch.source.stack if len(stacks) > 1 else ()) for fetch in fetches}
    masked = is_scattered(frozenset().union(*cuts))
    # What one use leaves out, another may reach for some tokens only.
    mixed = masked and len(cuts) > 1 and (reused or len(stacks) > 1)
    return Usage(
        fetched=bool(fetches),
        stack=next(iter(stacks)) if len(stacks) == 1 else (),
        irregular=len(stacks) > 1,
        reused=reused,
        recurrent=any(fetch.depth > fetch.source.depth for fetch in fetches),
        early=any(len(set(same)) > 1 for same in sites.values())
        or any(fetch.source.repeats for fetch in fetches),
        scanned=all(fetch.source.scanned for fetch in fetches),
        masked=masked,
        elementwise=mixed or any(fetch.elementwise for fetch in fetches),
        stop=fetches[0].stop if fetches else 0,
        fallbacks=tuple(use for use in uses if isinstance(use, Fallback)),
    )
