"""Runs small programs with and without run-time remedies, and compares all that they compute.

    python -m equality MODULE...

It prints a JSON object with each case's verdict. The tests run it on the CPU, and the GPU check on a
GPU, so it needs no pytest.
"""
