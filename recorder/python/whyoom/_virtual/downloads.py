"""Fetches a checkpoint from the Hub as a sparse file: its structure, and holes for its weights.

HTTP cannot send a hole, so this works inside `huggingface_hub`, with range requests to the sandbox's
gateway. It is installed only in a sandbox, which discards the file with every other write.
"""

import contextlib
import io
import json
import os
import re
import sys
import zipfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO
from urllib.parse import urlparse
from urllib.request import Request, urlopen

from whyoom._import_hook import when_imported
from whyoom._patching import replace
from whyoom._virtual import remarks

SMALLEST_SPARSE = 8 << 20
"""A smaller file is downloaded whole."""
LARGEST_FETCHED_TENSOR = 1024
"""Tensors up to this many bytes are fetched. Quantised checkpoints keep their settings in such."""
_LONGEST_HEADER = 100 << 20
"""The limit that safetensors itself has."""
_MOST_REQUESTS = 4096
_AT_ONCE = 16
_SMALLEST_GAP = 16 << 10
"""Ranges that are nearer to each other than this are fetched in one request."""
_ZIP_ENTRY_HEADER = 512
"""More than torch writes before an entry's data, with its name and its padding."""
_TIMEOUT = 300
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt)$")
_PICKLED_WEIGHTS = re.compile(r"(pytorch_model|adapter_model)[^/]*\.bin$")
"""Other pickles may hold data, or a model that runs on the CPU to prepare it."""

Range = tuple[int, int]


class _Remote(io.RawIOBase):
    """A file on the Hub. Whatever is read from it is also written to its place in `target`."""

    def __init__(self, url: str, headers: dict[str, str], size: int, target: BinaryIO) -> None:
        self._url, self._headers, self._target = url, headers, target
        self.size, self._position = size, 0

    def fetch(self, start: int, end: int) -> bytes:
        end = min(end, self.size)
        if start >= end:
            return b""
        headers = self._headers | {"Range": f"bytes={start}-{end - 1}"}
        with urlopen(Request(self._url, headers=headers), timeout=_TIMEOUT) as response:
            data: bytes = response.read(end - start) if response.status == 206 else b""
        if len(data) != end - start:
            raise ValueError("the server gives no ranges")
        os.pwrite(self._target.fileno(), data, start)
        return data

    def fetch_all(self, ranges: Iterable[Range]) -> None:
        joined: list[Range] = []
        for start, end in sorted(ranges):
            if joined and start - joined[-1][1] < _SMALLEST_GAP:
                start, earlier_end = joined.pop()
                end = max(end, earlier_end)
            joined.append((start, end))
        if len(joined) > _MOST_REQUESTS:
            raise ValueError("the file has too many parts")
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(lambda one: len(self.fetch(*one)), joined))

    def read(self, size: int | None = -1) -> bytes:
        end = self.size if size is None or size < 0 else self._position + size
        data = self.fetch(self._position, end)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position


def _fetch_safetensors(file: _Remote) -> None:
    """The file is the length of a header, that header as JSON, and the tensors."""
    length = int.from_bytes(file.fetch(0, 8), "little")
    if length > _LONGEST_HEADER:
        raise ValueError("this is no safetensors file")
    header = json.loads(file.fetch(8, 8 + length))
    offsets = (one["data_offsets"] for name, one in header.items() if name != "__metadata__")
    ranges = ((8 + length + start, 8 + length + end) for start, end in offsets)
    file.fetch_all((start, end) for start, end in ranges if end - start <= LARGEST_FETCHED_TENSOR)


def _fetch_pickle(file: _Remote) -> None:
    """Since torch 1.6, the file is a zip archive with one entry in `data/` for each storage."""

    def wanted(entry: zipfile.ZipInfo) -> Range:
        is_weight = "/data/" in entry.filename and entry.compress_size > LARGEST_FETCHED_TENSOR
        data = 0 if is_weight else entry.compress_size
        return entry.header_offset, entry.header_offset + _ZIP_ENTRY_HEADER + data

    with zipfile.ZipFile(file) as archive:
        file.fetch_all(map(wanted, archive.infolist()))


def _get(original: Callable[..., None], url: str, temp_file: BinaryIO, **options: Any) -> None:
    """Wraps `http_get`. A dataset's files hold its rows, and so are fetched whole."""
    path, size = urlparse(url).path, options.get("expected_size") or 0
    if size < SMALLEST_SPARSE or path.startswith("/datasets/") or not _WEIGHTS.search(path):
        return original(url, temp_file, **options)
    is_safetensors = path.endswith(".safetensors")
    if not options.get("resume_size") and (is_safetensors or _PICKLED_WEIGHTS.search(path)):
        # After any fault, the Hub's own client tries, and gives its own error.
        with contextlib.suppress(Exception):
            # Older clients append to the file, which would ignore the offsets.
            with open(temp_file.name, "r+b") as target:
                remote = _Remote(url, options.get("headers") or {}, size, target)
                (_fetch_safetensors if is_safetensors else _fetch_pickle)(remote)
                target.truncate(size)
            return remarks.tell("NotDownloaded")
        temp_file.truncate(0)
    name = path.rpartition("/")[2]
    print(f"whyoom: {name} ({size >> 20:,} MiB) has to be downloaded whole.", file=sys.stderr)
    remarks.tell("Downloaded")
    return original(url, temp_file, **options)


def install() -> None:
    # transformers would ask the Hub to convert a pickled checkpoint, and then fetch that too.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"

    @when_imported("huggingface_hub.file_download")
    def _(module: Any) -> None:
        replace(module, "http_get", _get)
        replace(module, "_check_disk_space", lambda *_: None)
