"""Estimates of memory and speed, made from a config before any weights load."""
