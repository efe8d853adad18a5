"""Torch twins: the reference for every kernel, and the CPU path."""
