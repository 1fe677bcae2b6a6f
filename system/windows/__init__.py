"""Calls into Windows. Only the other modules of `system` import these, and only there."""
