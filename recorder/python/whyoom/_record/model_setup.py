"""What a search shows of how models are set up: who optimizes them, and whether they checkpoint."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from whyoom import _native
from whyoom._record import facts
from whyoom._search import tensor_info
from whyoom._search.objects import attributes, members
from whyoom._search.search import Search
from whyoom._source.index import SourceIndex


def unseen_weights(search: Search) -> int:
    """The bytes of the parameters on the CPU that PyTorch did not allocate."""
    sizes = {
        tensor_info.address(one): tensor_info.visible_bytes(one) for one, _ in search.parameters
    }
    return sum(
        size for at, size in sizes.items() if at and at[0] < 0 < at[1] and _native.is_unseen(at)
    )


def unoptimized(search: Search, sources: SourceIndex, deadline: float) -> dict[str, object] | None:
    """Finds parameters that require gradients and are part of a live graph, though nothing is seen
    to update them. Returns the JSON of `whyoom_trace::Unoptimized`."""
    strays = {
        id(parameter): (parameter, module)
        for parameter, module in search.parameters
        if tensor_info.requires_grad(parameter) and id(parameter) not in search.optimized
    }
    if not strays or not search.optimized or not search.finished:
        return None
    walk = tensor_info.GraphWalk(deadline)
    roots = [tensor_info.grad_fn(tensor) for tensor, _ in search.tensors]
    nodes = [node for root in roots for node in walk.nodes(root)]
    found = [strays[id(leaf)] for leaf in walk.leaves if id(leaf) in strays]
    parameters = [parameter for parameter, _ in found]
    if not found or not walk.finished or _may_be_updated(parameters, search):
        return None
    outermost = Counter(module.path[: module.root_parts] for _, module in found).most_common(1)
    paths = [
        module.path for _, module in found if module.path[: module.root_parts] == outermost[0][0]
    ]
    common = os.path.commonprefix(paths)
    module = next(module for module in search.module_holdings if module.path == common)
    # Find the nodes that the other parameters' gradients need, since freezing would not free what
    # those save. Nodes are numbered as they are made, so a node comes after its inputs.
    wanted = {
        edge
        for edge, leaf in zip(walk.leaf_ids, walk.leaves, strict=True)
        if id(leaf) not in strays
    }
    for node in sorted(nodes, key=lambda node: node.number):
        if wanted.intersection(node.edges):
            wanted.add(node.id)
    kept = {at for node in nodes if node.id in wanted for at in node.saved or ()}
    kept.update(tensor_info.addresses([parameter for parameter, _ in search.parameters]))
    alive, others = _native.unexplained_bytes(
        [at for node in nodes for at in node.saved or () if at not in kept]
    )
    return {
        "position": _native.position(),
        "path": facts.of_path(module.path),
        "writes": facts.of_lines(sources.lines([module.target] if module.target else [])),
        "parameter_bytes": sum(map(tensor_info.visible_bytes, parameters)),
        "saved_bytes": alive - others,
    }


def _may_be_updated(parameters: list[Any], search: Search) -> bool:
    """Whether the parameters may be updated after all: by hand, by an optimizer that the search
    missed, or through copies in a higher precision."""
    gradients = tensor_info.addresses(
        [one for one in map(tensor_info.grad, parameters) if one is not None]
    )
    known = {id(parameter) for parameter, _ in search.parameters}
    copies = [one for key, one in search.optimized.items() if key not in known]
    return (
        _native.was_used_in("Optimizer", tensor_info.addresses(parameters))
        or _native.was_used_in("Forward", gradients)
        or sum(map(tensor_info.elements, copies)) >= sum(map(tensor_info.elements, parameters))
    )


def checkpointing(search: Search, sources: SourceIndex) -> dict[str, object] | None:
    """Describes the modules that were told to checkpoint, as `whyoom_trace::Checkpointing`."""
    if not search.checkpointed:
        return None
    outermost, holding = min(search.checkpointed, key=lambda pair: len(pair[1].path))
    # The flag is on each layer, or on a module that has a list of them.
    layers = [module for module, its in search.checkpointed if len(its.path) == len(holding.path)]
    if len(layers) == 1:
        lists = (
            members(attributes(one), "_modules") for one in _modules_in(outermost) if _is_list(one)
        )
        layers = [layer for _, layer in max(lists, key=len, default=[])]
    modules = [module for layer in layers for module in _modules_in(layer)]
    is_training = attributes(outermost).get("training") is True
    names = {name for _, name in holding.path}
    switching_off = [] if is_training else sources.calls("eval", names)
    return {
        "path": facts.of_path(
            os.path.commonprefix([its.path for _, its in search.checkpointed]) or holding.path
        ),
        "lines": facts.of_lines(switching_off + sources.asking_for_checkpoints()),
        "is_training": is_training,
        "layers": len(layers),
        "modules": _native.module_ids([(id(module), id(type(module))) for module in modules]),
    }


def _is_list(module: object) -> bool:
    return issubclass(type(module), torch.nn.ModuleList | torch.nn.Sequential)


def _modules_in(root: object) -> Iterator[object]:
    pending, seen = [root], set()
    while pending:
        if id(module := pending.pop()) not in seen:
            seen.add(id(module))
            yield module
            pending += [child for _, child in members(attributes(module), "_modules")]
