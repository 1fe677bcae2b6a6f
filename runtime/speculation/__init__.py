"""Speculative decoding: a cheap drafter proposes the next tokens, and the model verifies them all in one pass."""
