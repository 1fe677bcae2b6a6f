"""Safetensors checkpoints, in a folder or on Hugging Face, quantized or not."""
