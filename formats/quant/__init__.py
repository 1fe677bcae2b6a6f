"""The number formats, and the layouts in which their bytes are stored."""
