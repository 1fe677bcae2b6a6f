"""The vendors' driver libraries, loaded at run time."""
