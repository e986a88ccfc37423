"""Records each use of a weight, and sums up a leaf's uses as the states that routing looks up."""

import dataclasses
import enum
from collections.abc import Sequence

# Dimensions of a leaf. `None` stands for one that is not the leaf's own, such as a reshape makes.
Cuts = frozenset[int | None]


@dataclasses.dataclass(frozen=True)
class Source:
    """A leaf, or the layers that indexing and scans have sliced from it.

    Attributes:
      leaf: The leaf's position among the parameters.
      picks: For each dimension that has been sliced away, the index or the range of possible ones.
      site: An identity for the operation that took the last slice.
      depth: How many loops enclose that operation.
      repeats: Whether the same slice is taken again: in every iteration of a loop, or by `remat`.
      in_loop: Whether it is a loop that repeats it.
      scanned: Whether a scan took the last slice.
      is_derived: Whether it is only computed from the leaf, so that its uses send nothing.
    """

    leaf: int
    picks: frozenset[tuple[int, int | range]] = frozenset()
    site: object = None
    depth: int = 0
    repeats: bool = False
    in_loop: bool = False
    scanned: bool = False
    is_derived: bool = False

    @property
    def stack(self) -> tuple[int, ...]:
        return tuple(sorted(dim for dim, _ in self.picks))


class Contact(enum.IntEnum):
    """How an array meets the batch. For several uses, the highest counts."""

    NONE = enum.auto()
    BESIDE = enum.auto()  # Every row needs all of it, as with a bias.
    APPLIED = enum.auto()  # The same in a product, a look-up or a custom rule.
    ROWS = enum.auto()  # One of its dimensions lines up with the rows, as with labels.


@dataclasses.dataclass(frozen=True)
class Fetch:
    """A use for which a weight is all-gathered.

    Attributes:
      source: The weight.
      depth: How many loops enclose the use.
      cuts: The dimensions along which masks, slices and look-ups may leave out entries.
      elementwise: Whether the batch decides for each element if it gets a gradient.
      contact: How it meets the batch.
      overwrites: Whether the gradient that it gives is the weight's next value, as in fp8 layers.
      use_order: Sorts uses by the top-level operation that they are in, such as a `remat`.
    """

    source: Source
    depth: int
    cuts: Cuts = frozenset()
    elementwise: bool = False
    contact: Contact = Contact.NONE
    overwrites: bool = False
    use_order: int = 0


@dataclasses.dataclass(frozen=True)
class Fallback:
    """A use of a weight that is neither an island nor a custom rule whose gradient stays partial.

    Attributes:
      source: The weight.
      operation: The primitive's name.
      location: The line of the user's code that it came from.
      gathered: Whether the weight is at least all-gathered along its route.
    """

    source: Source
    operation: str
    location: str
    gathered: bool

    def __str__(self) -> str:
        return f"{self.operation} at {self.location}" if self.location else self.operation


class Reuse(enum.Enum):
    """How often a forward pass all-gathers the same elements of a leaf."""

    NEVER = enum.auto()
    ONCE = enum.auto()
    SHARED = enum.auto()  # For several uses, as with tied embeddings.
    EVERY_ITERATION = enum.auto()  # Throughout a loop, as with an LSTM's weights.
    IRREGULAR = enum.auto()  # Its uses disagree about which dimensions number its layers.


class Slicing(enum.Enum):
    """How a function takes layers from a leaf, and whether it takes the same layer again."""

    NONE = enum.auto()
    SCAN = enum.auto()
    REPEATED_SCAN = enum.auto()
    INDEX = enum.auto()  # As in `w[i]`.
    REPEATED_INDEX = enum.auto()


class Zeros(enum.Enum):
    """Where a leaf's gradient may be exactly zero, which quantizing it has to preserve."""

    ROWS = enum.auto()  # Only in whole rows and columns.
    MASKED = enum.auto()  # Wherever masks and slices say, which is the same on every device.
    ELEMENTWISE = enum.auto()  # In single elements that depend on the batch.


@dataclasses.dataclass(frozen=True)
class Usage:
    """All uses of one leaf, summed up.

    Attributes:
      reuse: How often its elements are used.
      slicing: How its layers are taken.
      stack: The dimensions that number those layers.
      zeros: Where its gradient may be zero.
      use_order: That of its first `Fetch`.
      fallbacks: The uses that are left to XLA.
      contact: How it meets the batch.
      is_overwritten: Whether its gradient is its next value, and so is no sum over the batch.
    """

    reuse: Reuse
    slicing: Slicing = Slicing.NONE
    stack: tuple[int, ...] = ()
    zeros: Zeros = Zeros.ROWS
    use_order: int = 0
    fallbacks: tuple[Fallback, ...] = ()
    contact: Contact = Contact.NONE
    is_overwritten: bool = False


def summarize(uses: Sequence[Fetch | Fallback], leaves: int) -> list[Usage]:
    """Returns the usage of each of this many leaves."""
    by_leaf: list[list[Fetch | Fallback]] = [[] for _ in range(leaves)]
    for use in uses:
        by_leaf[use.source.leaf].append(use)
    return [_summarize_leaf(leaf_uses) for leaf_uses in by_leaf]


def is_scattered(cuts: Cuts) -> bool:
    """Says whether these cuts may leave out elements that fill no whole row or column."""
    return len(cuts) > 1 or None in cuts


def _summarize_leaf(uses: Sequence[Fetch | Fallback]) -> Usage:
    fetches = [x for x in uses if isinstance(x, Fetch) and not x.source.is_derived]
    derived = [x for x in uses if isinstance(x, Fetch) and x.source.is_derived]
    fallbacks = tuple(use for use in uses if isinstance(use, Fallback))
    stacks = {use.source.stack for use in fetches or uses}
    stack = next(iter(stacks)) if len(stacks) == 1 else ()
    if not fetches:
        return Usage(Reuse.NEVER, stack=stack, fallbacks=fallbacks)
    sources = [fetch.source for fetch in fetches]
    shared = len({x.picks for x in sources}) < len(sources) or any(x.in_loop for x in sources)
    if len(stacks) > 1:
        reuse = Reuse.IRREGULAR
    elif any(fetch.depth > fetch.source.depth for fetch in fetches):
        reuse = Reuse.EVERY_ITERATION
    else:
        reuse = Reuse.SHARED if shared else Reuse.ONCE
    slicing = _slicing(sources) if stack else Slicing.NONE
    zeros = _zeros(fetches, shared=shared, irregular=reuse is Reuse.IRREGULAR)
    if any(x.elementwise or is_scattered(x.cuts) for x in derived):
        zeros = Zeros.ELEMENTWISE
    contact = max(x.contact for x in fetches)
    is_overwritten = len(fetches) == 1 and fetches[0].overwrites
    return Usage(
        reuse, slicing, stack, zeros, fetches[0].use_order, fallbacks, contact, is_overwritten
    )


def _slicing(sources: Sequence[Source]) -> Slicing:
    at_two_sites = len({(x.picks, x.site) for x in sources}) > len({x.picks for x in sources})
    repeated = at_two_sites or any(x.repeats for x in sources)
    if all(x.scanned for x in sources):
        return Slicing.REPEATED_SCAN if repeated else Slicing.SCAN
    return Slicing.REPEATED_INDEX if repeated else Slicing.INDEX


def _zeros(fetches: Sequence[Fetch], *, shared: bool, irregular: bool) -> Zeros:
    cuts = {fetch.cuts.union(fetch.source.stack if irregular else ()) for fetch in fetches}
    masked = is_scattered(frozenset().union(*cuts))
    # What one use leaves out, another may reach for some tokens only.
    mixed = masked and len(cuts) > 1 and (shared or irregular)
    if mixed or any(fetch.elementwise for fetch in fetches):
        return Zeros.ELEMENTWISE
    return Zeros.MASKED if masked else Zeros.ROWS
