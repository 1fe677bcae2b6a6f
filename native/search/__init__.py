"""The search for block scales, in C."""
