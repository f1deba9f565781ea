"""Names for traces: `job.whyoom`, and beside it `job.rank3.whyoom` or `job.process4711.whyoom`."""

import glob
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from whyoom._launch.job import Place


def create(path: Path) -> bool:
    """Whether this call made the file. Of two processes that try, only one does."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _numbered(wanted: Path) -> Iterator[Path]:
    yield wanted
    for number in itertools.count(2):
        yield wanted.with_name(f"{wanted.stem}-{number}{wanted.suffix}")


def claim(wanted: Path) -> Path:
    """Creates `wanted`, or else `wanted-2`, `wanted-3` and so on, and returns which."""
    return next(filter(create, _numbered(wanted)))


def of_place(job: Path, place: Place | None) -> Path:
    """The job's own name for a process with no rank, or if that name already has the rank."""
    if place is None or re.search(rf"rank[-_]?0*{place.rank}(?!\d)", job.name):
        return job
    return job.with_name(f"{job.stem}.rank{place.rank}{job.suffix}")


def of_process(job: Path) -> Path:
    return claim(job.with_name(f"{job.stem}.process{os.getpid()}{job.suffix}"))


def members(job: Path) -> dict[Path, int | None]:
    """The traces of a job's processes, with their ranks."""
    name = re.compile(rf"\.(?:rank(\d+)|process\d+)(?:-\d+)?{re.escape(job.suffix)}")
    paths = job.parent.glob(f"{glob.escape(job.stem)}.*")
    found = {path: name.fullmatch(path.name, len(job.stem)) for path in paths}
    return {path: int(it[1]) if it[1] else None for path, it in found.items() if it}


def is_being_written(path: Path) -> bool:
    """The recorder locks its file, where the file system can."""
    if sys.platform == "win32" or not path.is_file():
        return False
    import fcntl

    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def unused(wanted: Path, place: Place | None) -> Path:
    """A name for a job that no earlier one has. Ranks that start together get the same."""

    def is_unused(job: Path) -> bool:
        if place is None:
            return not members(job) and create(job)
        other = next((path for path in members(job) if path.stat().st_size), None)
        is_ours = other is None or is_being_written(other)
        return is_ours and not job.exists() and create(of_place(job, place))

    return next(filter(is_unused, _numbered(wanted)))


def clear(job: Path, place: Place | None) -> None:
    """Removes an earlier run's ranks. One rank of several leaves the others' files to them."""
    for path, rank in (members(job) | ({job: None} if place else {})).items():
        is_anothers = (
            place is not None
            and rank not in (None, place.rank)
            and (place.world_size is None or (rank or 0) < place.world_size)
        )
        if not is_anothers and path.is_file() and not is_being_written(path):
            path.unlink(missing_ok=True)
