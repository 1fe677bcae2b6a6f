"""Measuring speed, so that a small change can be told from noise and a wrong result from a fast one."""
