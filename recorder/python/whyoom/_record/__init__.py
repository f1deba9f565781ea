"""A recording in this process: its start and its end, and the facts that Python adds to it."""
