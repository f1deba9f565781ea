"""The `whyoom` command. Its work is done in Rust."""

import os
import signal
import sys

from whyoom import _native


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = _native.main(["whyoom", *sys.argv[1:]])
    if status < 0:  # The recorded program died of a signal, so die of the same one.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


if __name__ == "__main__":
    main()
