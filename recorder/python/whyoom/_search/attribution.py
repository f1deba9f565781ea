"""Works out which memory each path of a search holds, directly and through autograd graphs."""

from time import thread_time

from whyoom import _native
from whyoom._search import tensor_info
from whyoom._search.paths import Holding
from whyoom._search.search import Search
from whyoom._source.index import SourceIndex

UNEXPLAINED_SHARE = 0.25
"""Memory with no holder is worth a wider search from this share of all that is alive."""
THOROUGHLY_UNEXPLAINED_SHARE = 0.05
"""The same at an OOM and at the end, where there is more time. A smaller share is never reported."""
SMALLEST_UNEXPLAINED = 1 << 20


def fill(
    searches: list[Search], sources: SourceIndex, seconds: float
) -> tuple[list[Holding], bool]:
    """Fills in what each path holds. Returns the holdings, and whether all was done in time.

    `seconds` is the time for walking graphs. A block counts for the first holding that has it, so
    parameters are put first, and holdings with no particular role last.
    """
    found = [pair for search in searches for pair in search.tensors]
    holdings = list(dict.fromkeys(holding for _, holding in found))
    for holding in holdings:
        holding.direct, holding.saved, holding.visible_bytes, holding.nodes = [], [], 0, 0
    roots = []
    for tensor, holding in found:
        if at := tensor_info.address(tensor):
            holding.direct.append(at)
            holding.visible_bytes += tensor_info.visible_bytes(tensor)
        if (
            not holding.kind.endswith("Parameter")
            and (node := tensor_info.grad_fn(tensor)) is not None
        ):
            roots.append((node._sequence_nr(), node, holding))
    # Where graphs overlap, the shared part goes to a variable that the source adds to, then to any
    # that it sets, and last to a library's. Among equals the oldest tensor has it. So a recurrent
    # network's chain of steps goes to `hidden`, and not to the last step's `loss`.
    ranks = {
        holding: sources.best_rank(searches[0].targets(holding))
        for holding in {holding for _, _, holding in roots}
    }
    first_own = _native.first_own_node_number()
    walk, owners = tensor_info.GraphWalk(thread_time() + seconds), dict[int, Holding]()
    for _, root, holding in sorted(roots, key=lambda root: (ranks[root[2]], root[0])):
        known_leaves, edges = len(walk.leaves), [id(root)]
        for node in walk.nodes(root):
            owners[node.id] = holding
            edges += node.edges
            holding.nodes += 1
            holding.saved += node.saved or ()
            if node.number >= first_own:
                holding.oldest_node = min(node.number, holding.oldest_node or node.number)
        holding.saved += tensor_info.addresses(walk.leaves[known_leaves:])
        for owner in {owners[edge] for edge in edges if edge in owners}:
            searches[0].share(owner, holding)
    holdings.sort(
        key=lambda holding: (not holding.kind.endswith("Parameter"), holding.kind == "Other")
    )
    return holdings, walk.finished and all(search.finished for search in searches)


def unexplained(holdings: list[Holding], share: float = UNEXPLAINED_SHARE) -> int:
    """The bytes alive that none of `holdings` accounts for, or 0 if those are too few to matter."""
    if not tensor_info.may_read_saved() and any(holding.nodes for holding in holdings):
        return 0  # What these graphs have saved cannot be read now, and may be all the rest.
    alive, rest = _native.unexplained_bytes(
        [at for one in holdings for at in one.direct + one.saved]
    )
    return rest if rest > max(share * alive, SMALLEST_UNEXPLAINED) else 0
