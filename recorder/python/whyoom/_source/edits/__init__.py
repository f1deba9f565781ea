"""`whyoom fix`: edits for findings, and reruns that prove them."""
