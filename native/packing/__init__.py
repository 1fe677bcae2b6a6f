"""The tile and cpu layouts in C, for moving whole models between them."""
