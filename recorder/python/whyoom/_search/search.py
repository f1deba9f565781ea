"""One search for holders: a traversal that knows torch's tensors, modules and optimizers."""

import sys
from itertools import islice
from math import inf
from time import thread_time
from typing import Any

import torch
from torch.utils.data import BatchSampler

from whyoom._search import features, python_objects, tensor_info
from whyoom._search.objects import (
    attributes,
    class_name,
    inner_tensors,
    is_empty,
    is_users,
    members,
    module_of,
)
from whyoom._search.paths import EVERY_ITEM, Holding
from whyoom._search.traversal import Traversal, Visitor
from whyoom._source.index import CHECKPOINT_FLAGS
from whyoom._source.target import Target

MOST_OTHERS = 8
"""A holder lists at most this many other variables that share its memory."""
_MODULE_PARTS = {"_parameters", "_buffers", "_modules"}


class Search(Traversal):
    def __init__(
        self, deadline: float, limit: float = inf, within: dict[int, Any] | None = None
    ) -> None:
        """A model is searched whole if it is reached by the `deadline`, unless that would take
        beyond the `limit`. If `within` is given, only the objects with those ids are entered."""
        super().__init__(_VISITORS, deadline, within)
        self._limit = limit
        self.tensors: list[tuple[Any, Holding]] = []
        """Each tensor that was found, with the path to it."""
        self.named: list[tuple[str, int, str, Any]] = []
        """For each parameter, buffer, gradient and optimizer state: its kind, its module's id, its
        name in that module, and the tensor."""
        self.modules: dict[int, Any] = {}
        """By id."""
        self.parents: dict[int, tuple[Any, str]] = {}
        """By a module's id, the module that has it, and its key there. The key is empty for one
        that only wraps a function of its parent's."""
        self.first_paths: dict[int, Holding] = {}
        """By id, how each module was reached that a variable or a container led to."""
        self.module_holdings: list[Holding] = []
        self.parameters: list[tuple[Any, Holding]] = []
        """Each parameter, with the path to its module."""
        self.optimized: dict[int, Any] = {}
        """By id, the tensors that some optimizer updates."""
        self.checkpointed: list[tuple[Any, Holding]] = []
        """The modules that have been told to checkpoint their activations."""
        self.features: dict[int, set[str]] = {}
        """What modules declare, by the id of their class."""
        self.batch_sizes: set[int] = set()
        self.optimizers: set[str] = set()
        """The names of their classes."""
        self._models: list[tuple[Any, Holding, set[int]]] = []
        """Each outermost module, with its path and the ids of its parameters."""
        self._optimizers: list[tuple[Any, Holding, set[int]]] = []
        self._parameter_names: dict[int, tuple[int, str]] = {}
        """By id, a parameter's module's id, and its key there."""
        self._optimizer_states: list[tuple[Any, str, Any]] = []
        """A parameter, a key such as `exp_avg`, and the tensor under that key."""

    def run(self) -> None:
        super().run()
        # An optimizer may have been visited before the model that gives its parameters names.
        for parameter, key, tensor in self._optimizer_states:
            if found := self._parameter_names.get(id(parameter)):
                self.named.append(("OptimizerState", found[0], f"{found[1]} {key}", tensor))

    def name_aliases(self) -> None:
        """Gives each model and optimizer its other paths, all of which keep it alive.

        A model is also kept by whatever has some of its parameters. If that has no others, as its
        own optimizer or one of its layers, it can go too. An optimizer that trains more must stay,
        so its path goes on to `parameters()`, which no `del` takes.
        """
        owners: dict[int, dict[int, set[int]]] = {}
        for one, _, parameters in self._models + self._optimizers:
            for parameter in parameters:
                owners.setdefault(parameter, {})[id(one)] = parameters
        optimizers = {id(one) for one, _, _ in self._optimizers}
        for one, holding, parameters in self._models + self._optimizers:
            keepers = {id(one): parameters}
            for parameter in () if id(one) in optimizers else parameters:
                keepers.update(islice(owners[parameter].items(), MOST_OTHERS))
            paths = (
                to if its <= parameters else (*to, ("Call", "parameters"))
                for key, its in keepers.items()
                if key in optimizers or its <= parameters
                for to in self.model_paths.get(key, ())
            )
            # A method's `self` ends with the call.
            others = (to for to in paths if to != holding.path and to[1:] != (("Local", "self"),))
            first = list(islice(others, MOST_OTHERS))
            for part in holding.parts_of_kind():
                part.others = list(dict.fromkeys(part.others + first))[:MOST_OTHERS]

    def _claim(self, tensor: Any, holding: Holding) -> None:
        """Lists a tensor under its role's path, such as `model.parameters()`, even if a plain
        variable has reached it first."""
        self._seen[id(tensor)] = tensor
        self.tensors += [(inner, holding) for inner in inner_tensors(tensor)]

    def _tensor(self, tensor: Any, holding: Holding) -> None:
        if tensor_info.is_plain(type(tensor)):
            if issubclass(type(tensor), torch.nn.Parameter):
                holding = holding.of_kind(("Attribute", "data"), _kind_of_parameter(tensor))
            self.tensors += [(part, holding) for part in tensor_info.dense_parts(tensor)]
            if (grad := tensor_info.grad(tensor)) is not None:
                kind = "" if holding.kind == "Other" else "Gradient"
                self.add(grad, holding.child(("Attribute", "grad"), kind=kind))
        if type(tensor) is not torch.Tensor:
            python_objects.visit_instance(self, tensor, holding)

    def _module(self, root: Any, holding: Holding) -> None:
        """Visits a model and all its submodules at once."""
        self.first_paths[id(root)] = holding
        # A function that a module keeps wrapped in a plain container is no model of its own.
        is_bare = not any(members(attributes(root), part) for part in _MODULE_PARTS)
        if is_bare and holding.module is not None:
            self._adopt(holding.module, "", root)
        every_parameter = ("Call", "parameters")
        gradients = holding.child(every_parameter).child(EVERY_ITEM)
        gradients = gradients.of_kind(("Attribute", "grad"), "Gradient")
        buffers = holding.of_kind(("Call", "buffers"), "Buffer")
        holding.root_parts = len(holding.path)
        pending = [(root, holding)]
        own = set[int]()
        self._models.append((root, holding, own))
        while pending:
            if thread_time() > self._limit:
                self.finished = False
                return
            module, inside = pending.pop()
            self.modules[id(module)] = module
            self.module_holdings.append(inside)
            found = attributes(module)
            if issubclass(type(module), torch.nn.ModuleDict | torch.nn.ParameterDict):
                self.keys.update(key for part in _MODULE_PARTS for key, _ in members(found, part))
            if any(found.get(flag) is True for flag in CHECKPOINT_FLAGS):
                self.checkpointed.append((module, inside))
            if id(type(module)) not in self.features:
                self.features[id(type(module))] = set(features.of_module(type(module), found))
            for key, parameter in members(found, "_parameters"):
                if not issubclass(type(parameter), torch.Tensor):
                    continue
                own.add(id(parameter))
                self._parameter_names[id(parameter)] = id(module), key
                self.named.append(("Parameter", id(module), key, parameter))
                if tensor_info.is_plain(type(parameter)):
                    self.parameters.append((parameter, inside))
                if self.sharing is not None:
                    self._note_sharing(parameter, holding)
                self._claim(
                    parameter, holding.of_kind(every_parameter, _kind_of_parameter(parameter))
                )
                if (grad := tensor_info.grad(parameter)) is not None:
                    self.named.append(("Gradient", id(module), f"{key}.grad", grad))
                    self._claim(grad, gradients)
            for key, buffer in members(found, "_buffers"):
                if not issubclass(type(buffer), torch.Tensor):
                    continue
                # A buffer may be a leak if the user's own module manages it, or if it has a graph.
                # Such a buffer gets a path of its own.
                usual = (
                    not is_users(module_of(type(module))) and tensor_info.grad_fn(buffer) is None
                )
                self._claim(buffer, buffers if usual else inside.attribute(key))
                if tensor_info.grad_fn(buffer) is None:
                    self.named.append(("Buffer" if usual else "Other", id(module), key, buffer))
            for key, child in members(found, "_modules"):
                if id(child) in self.model_paths:
                    self.note_path(child, inside.attribute(key).path)
                if self._adopt(module, key, child):
                    self._seen[id(child)] = child
                    pending.append((child, inside.attribute(key)))
            inside.module = module
            rest = (
                (key, item)
                for key, item in found.items()
                if key not in _MODULE_PARTS and not is_empty(item)
            )
            for key, item in rest:
                python_objects.add_attributes(self, [(key, item)], inside)
                # In a list of models, the line to change is the one that stores on the module.
                if type(item) is torch.Tensor and inside.container is not None:
                    inside.attribute(key, "Tensor").target = Target(key, kind="Tensor")

    def _adopt(self, parent: Any, key: str, child: Any) -> bool:
        """Returns false if the child has a parent already, or is itself around this one."""
        outer = parent
        while outer is not child and id(outer) in self.parents:
            outer = self.parents[id(outer)][0]
        is_new = outer is not child and id(child) not in self.parents
        if is_new:
            self.parents[id(child)] = parent, key
        return is_new

    def _optimizer(self, optimizer: object, holding: Holding) -> None:
        found = attributes(optimizer)
        if "state" in found:  # A wrapper has none of its own.
            self.optimizers.add(class_name(optimizer))
        groups, own = found.get("param_groups"), set[int]()
        self._optimizers.append((optimizer, holding, own))
        holding.root_parts = len(holding.path)
        for group in groups if type(groups) is list else ():
            if type(group) is dict and type(parameters := group.get("params")) is list:
                tensors = (one for one in parameters if issubclass(type(one), torch.Tensor))
                by_id = {id(one): one for one in tensors}
                self.optimized |= by_id
                own.update(by_id)
        state = holding.of_kind(("Attribute", "state"), "OptimizerState")
        for parameter, entries in members(found, "state"):
            for key, item in members({"": entries}, ""):
                if issubclass(type(item), torch.Tensor) and type(key) is str:
                    self._claim(item, state)
                    self._optimizer_states.append((parameter, key, item))
                else:
                    self.add(item, state)
        python_objects.add_attributes(
            self, ((key, item) for key, item in found.items() if key != "state"), holding
        )

    def _batch_sampler(self, sampler: object, holding: Holding) -> None:
        if type(size := attributes(sampler).get("batch_size")) is int:
            self.batch_sizes.add(size)


def _kind_of_parameter(parameter: Any) -> str:
    """The name of a `whyoom_trace::TensorKind`."""
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    if any(
        "float" not in (name := tensor_info.dtype(part)) and "complex" not in name
        for part in inner_tensors(parameter)
    ):
        return "QuantisedParameter"
    if issubclass(type(parameter), sharded):
        return "ShardedParameter"
    return "Parameter" if tensor_info.requires_grad(parameter) else "FrozenParameter"


_VISITORS: list[tuple[Any, Visitor]] = [
    (torch._C.TensorBase, Search._tensor),
    (torch.nn.Module, Search._module),
    (torch.optim.Optimizer, Search._optimizer),
    (BatchSampler, Search._batch_sampler),
    *python_objects.VISITORS,
]
