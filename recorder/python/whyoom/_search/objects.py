"""Reads the program's objects without running any of its code.

`isinstance`, `getattr` and iteration could all call a method of the program's. So types are tested
with `type()`, and containers and attributes are read through the built-in classes.
"""

import contextlib
import sys
import types
from itertools import islice
from typing import Any

import torch

from whyoom import _native
from whyoom._search import tensor_info

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, types.CodeType, torch.dtype,
          torch.device, torch.Size, types.BuiltinFunctionType}  # fmt: skip
_ATOM_IDS = {id(kind) for kind in _ATOMS}
"""An atom is a value that cannot lead to a tensor. Hashing a class could run its metaclass's
code."""
_RECORD_FIELDS = 64
"""`is_flat` looks at this many fields of a record."""
_INNER_ITEMS = 4
"""And at this many items of each list in the record."""
MOST_ITEMS = 20_000
"""At most this many items of one container are searched: the newest, since a leak adds those."""


def attributes(value: object) -> dict[str, Any]:
    """A copy of the object's `__dict__`, or an empty one if it has none that can be read safely."""
    descriptor = tensor_info.class_attribute(type(value), "__dict__")
    if type(descriptor) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
        return {}
    try:
        found = descriptor.__get__(value)
    except (AttributeError, TypeError):  # A proxy that forwards it.
        return {}
    if not issubclass(type(found), dict):
        return {}
    is_small = dict.__len__(found) <= MOST_ITEMS
    return dict.copy(found) if is_small else dict(islice(dict.items(found), MOST_ITEMS))


def class_name(value: object) -> str:
    return str(type.__dict__["__name__"].__get__(type(value)))


def is_atom(value: object) -> bool:
    return id(type(value)) in _ATOM_IDS


def is_array(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def array_base(array: object) -> object:
    """The object that owns a NumPy array's memory, or None if the array owns it."""
    return sys.modules["numpy"].ndarray.base.__get__(array)


def is_flat(value: Any, depth: int = 2) -> bool:
    """Whether a value looks like plain data: an atom, or a record of atoms and lists of atoms."""
    most = _RECORD_FIELDS if depth == 2 else _INNER_ITEMS
    if type(value) is dict:
        value = tuple(islice(value.values(), most))
    if depth and (type(value) is tuple or type(value) is list):
        return all(is_flat(item, depth - 1) for item in value[:most] if not is_atom(item))
    return is_atom(value)


def is_empty(value: Any) -> bool:
    """Whether it is an empty dictionary or set, as most of a module's tables of hooks are."""
    return (
        dict.__len__(value) == 0
        if issubclass(type(value), dict)
        else type(value) is set and not value
    )


def module_of(kind: type) -> object:
    name = tensor_info.class_attribute(kind, "__module__")
    return sys.modules.get(name) if type(name) is str else None


def file_of(module: object) -> str:
    file = module.__dict__.get("__file__") if type(module) is types.ModuleType else None
    return file if type(file) is str else ""


def is_users(module: object) -> bool:
    """Whether a Python module is the user's own, and not a library's."""
    if module is sys.modules.get("__main__"):  # A notebook's has no file.
        return True
    return (file := file_of(module)) != "" and not _native.is_library(file)


def members(found: dict[str, Any], name: str) -> list[tuple[Any, Any]]:
    """The items of the dictionary `found[name]`, such as a module's `_parameters`, but for None."""
    table = found.get(name)
    if not issubclass(type(table), dict):
        return []
    return [pair for pair in list(islice(dict.items(table), MOST_ITEMS)) if pair[1] is not None]  # type: ignore[arg-type]


def slots(value: object) -> list[tuple[str, Any]]:
    """The name and the value of each slot that is set, in the object's class and all its bases."""
    found = []
    for base in type.__dict__["__mro__"].__get__(type(value)):
        namespace = type.__dict__["__dict__"].__get__(base)
        for name, slot in namespace.items() if "__slots__" in namespace else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError, TypeError):  # Unset, or another class's.
                    found.append((name, slot.__get__(value)))
    return found


def inner_tensors(tensor: Any) -> list[Any]:
    """The tensor itself, or those that a subclass such as DTensor keeps its values in."""
    if tensor_info.is_plain(type(tensor)):
        return tensor_info.dense_parts(tensor)
    parts = [*attributes(tensor).values(), *(part for _, part in slots(tensor))]
    tensors = (part for part in parts if issubclass(type(part), torch.Tensor))
    return [inner for part in tensors if part is not tensor for inner in inner_tensors(part)]
