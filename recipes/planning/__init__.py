"""Recipes, and all that is decided about a file before its weights are read."""
