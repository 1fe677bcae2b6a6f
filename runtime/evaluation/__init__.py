"""Perplexity and KL divergence."""
