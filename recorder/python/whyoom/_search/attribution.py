"""Works out what each path that a search has found holds, directly and through graphs."""

from time import thread_time

from whyoom import _native
from whyoom._search import tensor_info
from whyoom._search.paths import Holding
from whyoom._search.search import Search

UNEXPLAINED_SHARE = 0.25
SMALLEST_UNEXPLAINED = 1 << 20


def fill(searches: list[Search], seconds: float) -> tuple[list[Holding], bool]:
    """The holdings, and whether there was time for it all."""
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
    # The oldest tensor claims a shared graph: `hidden` holds the chain, not the output after it.
    walk, owners = tensor_info.GraphWalk(thread_time() + seconds), dict[int, Holding]()
    for _, root, holding in sorted(roots, key=lambda root: root[0]):
        known_leaves, edges = len(walk.leaves), [id(root)]
        for node in walk.nodes(root):
            owners[node.id] = holding
            edges += node.edges
            holding.nodes += 1
            holding.saved += node.saved or ()
            holding.oldest_node = min(node.number, holding.oldest_node or node.number)
        holding.saved += tensor_info.addresses(walk.leaves[known_leaves:])
        for owner in {owners[edge] for edge in edges if edge in owners}:
            searches[0].share(owner, holding)
    holdings.sort(
        key=lambda holding: (not holding.kind.endswith("Parameter"), holding.kind == "Other")
    )
    return holdings, walk.finished and all(search.finished for search in searches)


def unexplained(holdings: list[Holding]) -> int:
    """The bytes that none of `holdings` has, if they are much of what is alive."""
    if not tensor_info.may_read_saved() and any(holding.nodes for holding in holdings):
        return 0  # Those graphs may hold all of it.
    alive, rest = _native.unexplained_bytes(
        [at for one in holdings for at in one.direct + one.saved]
    )
    return rest if rest > max(UNEXPLAINED_SHARE * alive, SMALLEST_UNEXPLAINED) else 0
