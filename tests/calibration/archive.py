"""The one file that the GPU check gives: a zip of `results.json`, and a folder for each check."""

import json
import re
import zipfile
import zlib

NAME = "gpu-check.zip"
RESULTS = "results.json"
FORMAT, VERSION = "whyoom GPU check", 1
LARGEST = 15 << 20
"""Bytes of contents. With the zip's own index, an archive stays under 16 MiB."""
LARGEST_RESULTS = 64 << 20
"""Unpacked. A whole check's results are a small part of this."""

# What `read` requires. A tuple is a choice, and the key `str` stands for every key.
MACHINE = {
    "gpu": str,
    "capability": re.compile(r"\d+\.\d+"),
    "multiprocessors": int,
    "capacity": int,
    "held_by_others": (int, type(None)),
    "is_virtual": bool,
    "torch": str,
}
ROW = {
    "family": str,
    "group": str,
    "arguments": dict,
    "outcome": str,
    "detail": str,
    "calls": {str: {"workspace": int, "kept": int, "refused": int}},
    "outside": (int, type(None)),
}
CONTENTS = {
    "machine": MACHINE,
    "seconds": int,
    "checks": {str: {"outcome": str, "note": str, "figures": dict}},
    "sweeps": {str: [ROW]},
}


class BadArchive(Exception):
    pass


def write(path, results, files):
    """Replaces the archive in one step, so that a kill leaves the earlier one whole.

    `files` maps names in the archive to paths. If they do not all fit, the largest are left out,
    and `left-out.txt` names them.
    """
    unfinished, left_out = path.with_suffix(".unfinished"), []
    with unfinished.open("wb") as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        packed.writestr(RESULTS, json.dumps({"format": FORMAT, "version": VERSION} | results))
        for size, name in sorted((source.stat().st_size, name) for name, source in files.items()):
            if file.tell() + size <= LARGEST:
                packed.writestr(name, files[name].read_bytes())
            else:
                left_out.append(name)
        if left_out:
            packed.writestr("left-out.txt", "\n".join(left_out))
    unfinished.replace(path)


def read(path):
    """The results. Raises BadArchive, with the reason, for any other file."""
    foreign = f"{path} is not an archive of the GPU check"
    try:
        with zipfile.ZipFile(path) as packed:
            if RESULTS not in packed.namelist():
                raise BadArchive(f"{foreign}: it has no {RESULTS}")
            if packed.getinfo(RESULTS).file_size > LARGEST_RESULTS:
                raise BadArchive(f"{foreign}: its {RESULTS} is too large")
            results = json.loads(packed.read(RESULTS))
    except OSError as error:
        raise BadArchive(f"cannot read {path}: {error.strerror}") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise BadArchive(f"{foreign}, or it is damaged: {error}") from None
    if not isinstance(results, dict) or results.get("format") != FORMAT:
        raise BadArchive(f"{foreign}: its {RESULTS} is another program's")
    if results.get("version") != VERSION:
        raise BadArchive(f"{path} has version {results.get('version')!r}, and this reads {VERSION}")
    for key, shape in CONTENTS.items():
        if not _has_shape(results.get(key), shape):
            raise BadArchive(f"{path} is damaged: `{key}` in its {RESULTS} is missing or wrong")
    return results


def _has_shape(value, shape):
    if isinstance(shape, re.Pattern):
        return isinstance(value, str) and bool(shape.fullmatch(value))
    if isinstance(shape, list):
        return isinstance(value, list) and all(_has_shape(item, shape[0]) for item in value)
    if not isinstance(shape, dict):
        return isinstance(value, shape)
    if not isinstance(value, dict):
        return False
    if str in shape:
        return all(_has_shape(item, shape[str]) for item in value.values())
    return all(key in value and _has_shape(value[key], part) for key, part in shape.items())
