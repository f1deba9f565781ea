"""Reads the program's objects without running any of its code.

Types are told by `type()`, and containers and attributes are read through the built-in classes.
"""

import types
from itertools import islice
from typing import Any

import torch

from whyoom import _native, _tensors

_ATOMS = {type(None), bool, int, float, complex, str, bytes, range, types.CodeType, torch.dtype,
          torch.device, torch.Size, types.BuiltinFunctionType}  # fmt: skip
_ATOM_IDS = {id(kind) for kind in _ATOMS}
_RECORD_FIELDS = 64


def attributes(value: object) -> dict[str, Any]:
    descriptor = _tensors.class_attribute(type(value), "__dict__")
    if type(descriptor) not in (types.GetSetDescriptorType, types.MemberDescriptorType):
        return {}
    try:
        found = descriptor.__get__(value)
    except (AttributeError, TypeError):  # A proxy that forwards it.
        return {}
    return dict.copy(found) if issubclass(type(found), dict) else {}


def class_name(value: object) -> str:
    return str(type.__dict__["__name__"].__get__(type(value)))


def is_atom(value: object) -> bool:
    return id(type(value)) in _ATOM_IDS


def is_flat(value: Any) -> bool:
    """Whether it is an atom, or a small record of atoms."""
    if type(value) is dict:
        value = tuple(islice(value.values(), _RECORD_FIELDS))
    if type(value) is tuple or type(value) is list:
        return all(map(is_atom, value[:_RECORD_FIELDS]))
    return is_atom(value)


def is_empty(value: Any) -> bool:
    return (
        dict.__len__(value) == 0
        if issubclass(type(value), dict)
        else type(value) is set and not value
    )


def is_torchs(kind: type) -> bool:
    module = _tensors.class_attribute(kind, "__module__")
    return type(module) is str and module.startswith("torch.")


def is_users(module: object) -> bool:
    file = module.__dict__.get("__file__") if type(module) is types.ModuleType else None
    return type(file) is str and not _native.is_library(file)


def members(found: dict[str, Any], name: str) -> list[tuple[Any, Any]]:
    table = found.get(name)
    if not issubclass(type(table), dict):
        return []
    return [pair for pair in list(dict.items(table)) if pair[1] is not None]  # type: ignore[arg-type]


def slots(value: object) -> list[tuple[str, Any]]:
    names = _tensors.class_attribute(type(value), "__slots__")
    found = []
    for name in names if type(names) in (tuple, list) else ():
        slot = _tensors.class_attribute(type(value), name)
        try:
            if type(slot) is types.MemberDescriptorType:
                found.append((name, slot.__get__(value)))
        except AttributeError:
            continue
    return found
