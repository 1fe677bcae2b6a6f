"""Changing the layout of a GGUF, and exporting it to llama.cpp."""
