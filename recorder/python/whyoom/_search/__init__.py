"""Searches the running program's variables, to find which of them holds each tensor."""
