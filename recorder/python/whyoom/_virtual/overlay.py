"""Diverts what a rehearsal writes through Python into a folder that is thrown away.

Once a model has run, every new file goes to a mirror of its path, where the program can read it
back. No earlier file is replaced, moved or removed: savers rotate checkpoints in all three ways.
Until then, and in libraries' caches, a program may still download and prepare its data.
"""

import atexit
import builtins
import contextlib
import io
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from whyoom._virtual import remarks
from whyoom._virtual.imports import replace

_WEIGHTS = (".pt", ".pth", ".pth.tar", ".ckpt", ".safetensors", ".distcp", ".onnx")
"""Diverted from the start, since weights that were never initialised mean nothing either."""
_CACHES = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
_SYSTEM = ("/dev", "/proc", "/sys")

Function = Callable[..., Any]
_stat, _rmdir, _unlink = os.stat, os.rmdir, os.unlink
_folder = ""
_has_begun = False
_made_folders: list[str] = []


def begin() -> None:
    global _has_begun
    _has_begun = True


def _is_under(path: str, *folders: str) -> bool:
    return (path + "/").startswith(tuple(os.path.abspath(one) + "/" for one in folders if one))


def _is_cached(path: str) -> bool:
    usual = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    chosen = (os.environ.get(name, "") for name in _CACHES)
    return _is_under(path, f"{usual}/huggingface", f"{usual}/torch", *chosen)


def _mirror(path: Any) -> str | None:
    """None for a descriptor, an open file, and a path that is never diverted."""
    if not isinstance(path, str | bytes | os.PathLike):
        return None
    whole = os.path.abspath(os.fsdecode(path))
    return None if _is_under(whole, _folder, *_SYSTEM) else f"{_folder}/files{whole}"


def _is_guarded(path: Any) -> bool:
    if _mirror(path) is None:
        return False
    whole = os.path.abspath(os.fsdecode(path))
    return (_has_begun or whole.endswith(_WEIGHTS)) and not _is_cached(whole)


def for_reading(path: Any) -> Any:
    mirror = _mirror(path)
    return mirror if mirror and os.access(mirror, os.F_OK) and not os.path.isdir(mirror) else path


def for_saving(path: Any) -> Any:
    """Diverts it whatever its name and place."""
    if (mirror := _mirror(path)) is None:
        return path
    _stat(os.path.dirname(os.path.abspath(path)))  # A missing folder is the program's error.
    os.makedirs(os.path.dirname(mirror), exist_ok=True)
    if os.path.islink(mirror):
        _unlink(mirror)
    if remarks.is_new("Said", None):
        print(
            f"whyoom: {os.fsdecode(path)} and later files are not really written.", file=sys.stderr
        )
    remarks.tell_here("Diverted")
    return mirror


def _for_writing(path: Any) -> Any:
    return for_saving(path) if _is_guarded(path) or for_reading(path) is not path else path


def _open(original: Function, file: Any, mode: str = "r", *rest: Any, **more: Any) -> Any:
    # An opener goes through `os.open`. "r+" is how NumPy maps a dataset that it only reads.
    choose = for_reading if "r" in mode or more.get("opener") else _for_writing
    return original(choose(file), mode, *rest, **more)


def _open_descriptor(original: Function, path: Any, flags: int, *rest: Any, **more: Any) -> Any:
    if more.get("dir_fd") is None:
        path = _for_writing(path) if flags & (os.O_CREAT | os.O_TRUNC) else for_reading(path)
    return original(path, flags, *rest, **more)


def _look(original: Function, path: Any, *rest: Any, **more: Any) -> Any:
    return original(for_reading(path) if more.get("dir_fd") is None else path, *rest, **more)


def _remove(original: Function, path: Any, **more: Any) -> None:
    if more.get("dir_fd") is not None or for_reading(path) is not path or not _is_guarded(path):
        _look(original, path, **more)
    else:
        _stat(path, follow_symlinks=False)


def _remove_tree(original: Function, path: Any, *rest: Any, **more: Any) -> None:
    if not _is_guarded(path):
        return original(path, *rest, **more)  # type: ignore[no-any-return]
    original(_mirror(path), ignore_errors=True)
    with contextlib.suppress(OSError):
        if os.path.abspath(path) in _made_folders:
            _rmdir(path)


def _make_folder(original: Function, path: Any, *rest: Any, **more: Any) -> None:
    """It is really made, since listings do not show the mirror."""
    original(path, *rest, **more)
    if _is_guarded(path):
        _made_folders.append(os.path.abspath(path))


def _link(original: Function, src: Any, dst: Any, *rest: Any, **more: Any) -> None:
    original(for_reading(src), _for_writing(dst), *rest, **more)


def _move(original: Function, src: Any, dst: Any, **more: Any) -> None:
    if for_reading(src) is not src and not _is_guarded(dst):
        original(for_reading(src), for_saving(dst))
    elif not _is_guarded(dst) and not _is_guarded(src):
        original(src, dst, **more)
    elif os.path.isdir(src):
        os.makedirs(dst, exist_ok=True)
        if os.path.isdir(inside := _mirror(src) or src):
            shutil.copytree(inside, for_saving(dst), symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(src)
    elif for_reading(src) is not src or _mirror(src) is None:
        original(for_reading(src), for_saving(dst))
    else:
        _stat(src)
        with contextlib.suppress(FileNotFoundError):
            _unlink(target := for_saving(dst))
        os.symlink(os.path.abspath(src), target)


def _remove_empty_folders() -> None:
    """A trainer would take an empty `checkpoint-500` for one to resume from."""
    for path in reversed(_made_folders):
        with contextlib.suppress(OSError):
            _rmdir(path)


def install(folder: Path) -> None:
    global _folder
    _folder = str(folder)
    wrappers: dict[str, Function] = {
        **dict.fromkeys(("stat", "lstat", "chmod", "utime", "setxattr", "listxattr"), _look),
        **dict.fromkeys(("remove", "unlink"), _remove),
        **dict.fromkeys(("rename", "replace"), _move),
        **dict.fromkeys(("link", "symlink"), _link),
        "open": _open_descriptor,
        "mkdir": _make_folder,
    }
    abilities = os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks
    for name, wrapper in wrappers.items():
        able = [functions for functions in abilities if getattr(os, name) in functions]
        replace(os, name, wrapper)
        for functions in able:
            functions.add(getattr(os, name))
    replace(shutil, "rmtree", _remove_tree)
    replace(io, "open", _open)
    builtins.open = io.open
    atexit.register(_remove_empty_folders)
