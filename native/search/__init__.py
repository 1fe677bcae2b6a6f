"""The search for codes and scales, in C: for an element times a block scale, and for llama.cpp's types."""
