"""The magics `%%whyoom` and `%whyoom`."""

from typing import Any

from whyoom._record.api import now, record


def load_ipython_extension(shell: Any) -> None:
    def whyoom(line: str, cell: str) -> None:
        """Record this cell, then show the report and the page. Usage: %%whyoom [FILE]"""
        from IPython.display import display

        recording = record(line.strip() or None).__enter__()
        error = None
        try:
            result = shell.run_cell(cell)
            error = result.error_in_exec
        finally:
            recording.__exit__(None, error, None)
        recording.report()
        display(recording)

    shell.register_magic_function(whyoom, "cell")
    shell.register_magic_function(_whyoom_now, "line", "whyoom")


def _whyoom_now(line: str) -> None:
    """Say what is alive now, and what would free it. Usage: %whyoom [FILE]"""
    recording = now(line.strip() or None)
    print(f"To share this report, run `!whyoom share {recording.path.name} -o post.md`.\n")
    recording.report()
