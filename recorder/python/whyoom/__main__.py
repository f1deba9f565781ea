"""The `whyoom` command. Its work is done in Rust."""

import os
import signal
import sys

from whyoom import _native


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = _native.main(["whyoom", *sys.argv[1:]])
    if status < 0:  # The recorded program died of a signal, so die of the same one.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    # Windows's statuses have 32 bits, such as 0xC000013A for Ctrl-C, and Python takes them signed.
    sys.exit(status if status < 1 << 31 else status - (1 << 32))


if __name__ == "__main__":
    main()
