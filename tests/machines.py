"""Runs a command as another kind of machine would: `python machines.py TRAIT[,TRAIT...] COMMAND...`.

no-namespaces, no-landlock: the kernel refuses them, as under Docker's default profile or gVisor.
user: root becomes an ordinary user.
"""

import ctypes
import errno
import os
import stat
import struct
import sys
from pathlib import Path

USER = 4242
libc = ctypes.CDLL(None, use_errno=True)
REFUSED = {"no-namespaces": (272, errno.EPERM), "no-landlock": (444, errno.ENOSYS)}
"""`unshare` and `landlock_create_ruleset` on x86-64, and their errors."""
NEW_MOUNTS, BIND, RECURSIVE, PRIVATE = 0x20000, 0x1000, 0x4000, 0x40000


def check(result):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def refuse(number, error):
    load, if_equal, give = 0x20, 0x15, 0x06
    program = [(load, 0, 0, 0), (if_equal, 0, 1, number), (give, 0, 0, 0x50000 | error)]
    program.append((give, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in program))
    no_new_privileges, seccomp, by_filter = 38, 22, 2
    check(libc.prctl(no_new_privileges, 1, 0, 0, 0))
    check(libc.prctl(seccomp, by_filter, struct.pack("HP", len(program), ctypes.addressof(code))))


def open_the_way_to(paths):
    """Python may be installed in root's home. In this process's own mounts, others may enter that."""
    folders = {folder for path in paths for folder in Path(path).resolve().parents}
    closed = sorted(it for it in folders if not it.stat().st_mode & stat.S_IXOTH)
    check(libc.unshare(NEW_MOUNTS))
    check(libc.mount(None, b"/", None, RECURSIVE | PRIVATE, None))
    for folder in closed:
        inside = {it: os.open(it, os.O_PATH) for it in folders if it.parent == folder}
        check(libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, b"mode=755"))
        for path, descriptor in inside.items():
            path.mkdir()
            source = f"/proc/self/fd/{descriptor}".encode()
            check(libc.mount(source, bytes(path), None, BIND | RECURSIVE, None))


def main(traits, command):
    if "user" in traits and os.getuid() == 0:
        here = os.getcwd()
        open_the_way_to([sys.executable, f"{sys.prefix}/bin", __file__, f"{here}/any"])
        os.chdir(here)
        os.setgroups([])
        os.setgid(USER)
        os.setuid(USER)
    for trait in traits & REFUSED.keys():
        refuse(*REFUSED[trait])
    os.execv(command[0], command)


if __name__ == "__main__":
    main(set(sys.argv[1].split(",")), sys.argv[2:])
