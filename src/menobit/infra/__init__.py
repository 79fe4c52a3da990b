"""Offloading, resuming, process groups, devices and compute dtypes."""
