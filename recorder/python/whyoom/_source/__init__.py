"""Reads the program's source code: the lines that write to a variable, and edits for findings."""
