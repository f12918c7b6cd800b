"""Runs the GPU's code without a GPU, on CUDA tensors that have no memory, and counts what it does.

`python -m tests.support.traced_gpu --help` is the command line. Tests call `child.run_traced`.
"""
