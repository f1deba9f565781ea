"""Makes text safe to pass to Rust."""


def printable(text: str) -> str:
    """Replaces lone surrogates, which Python uses for the undecodable bytes of a path."""
    return text if text.isascii() else text.encode(errors="replace").decode()
