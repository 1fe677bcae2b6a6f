"""How a checkpoint becomes a quantized file: presets, planning and rounding."""
