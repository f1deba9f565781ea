"""The remedies that `--with` applies to a running program. docs/run-time-remedies.md is the manual.

Each leaves the program's results as they are, or declines to act, or raises `Unsupported`.
"""
