"""Rounding a plan's tensors to their formats."""
