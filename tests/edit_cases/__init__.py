"""The programs of `test_edit_safety.py`, whose fixture explains their comments."""
