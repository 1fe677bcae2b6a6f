"""Reading, writing and checking GGUF files."""
