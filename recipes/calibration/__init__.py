"""Calibrated rounding, guided by the model's activations and gradients on sample text."""
