"""The script that `whyoom estimate` rehearses, and its measuring of other sizes."""
