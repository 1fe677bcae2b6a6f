"""The search for codes and scales: in numpy for any codec, and in C for an element times a block scale."""
