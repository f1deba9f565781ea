"""Starts recording, or a rehearsal, inside each Python that runs under a whyoom command."""
