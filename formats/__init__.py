"""Bytes and numbers: elements, layouts, GGUF, checkpoints and tokenizers, in plain numpy."""
