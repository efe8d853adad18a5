"""Kernels tuned for Hopper (sm_90)."""
