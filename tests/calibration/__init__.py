"""The parts of `gpu_check.py`, which measures a real GPU, and of `gpu_errors.py`, which compares.

No module here imports torch or uses the GPU. They start the scripts in `programs/` for that.
"""
