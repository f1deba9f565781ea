"""The `whyoom` command. Its work is done in Rust."""

import glob
import os
import signal
import sys

from whyoom import _native


def _with_wildcards_expanded(words: list[str]) -> list[str]:
    """Windows's shells leave that to the program. These commands take several files."""
    if (
        sys.platform != "win32"
        or not words
        or words[0] not in ("report", "view", "watch", "share", "whatif")
    ):
        return words
    return [one for word in words for one in ("*" in word and sorted(glob.glob(word))) or [word]]


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = _native.main(["whyoom", *_with_wildcards_expanded(sys.argv[1:])])
    if status < 0:  # The recorded program died of a signal, so die of the same one.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    # Windows's statuses have 32 bits, such as 0xC000013A for Ctrl-C, and Python takes them signed.
    sys.exit(status if status < 1 << 31 else status - (1 << 32))


if __name__ == "__main__":
    main()
