"""Rounding that looks at what the model does with each weight."""
