"""The files in which a checkpoint describes its text."""

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
GENERATION = "generation_config.json"
TEKKEN, SENTENCEPIECE_MODEL, TIKTOKEN = OTHER_VOCABULARIES = "tekken.json", "tokenizer.model", "tiktoken.model"
"""What stands in for a tokenizer.json, in order of preference."""
