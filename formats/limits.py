"""Limits on the sizes and counts in input files. Each is well above real use, and docs/limits.md lists them all."""

from typing import NamedTuple

from mxtile.system.errors import MxtileError


class Limit(NamedTuple):
    most: int
    what: str

    def check(self, found: int, where: object) -> int:
        if found > self.most:
            raise MxtileError(f"{where} has {found} {self.what}, and the limit is {self.most}. Get an intact copy")
        return found


HEADER_BYTES = Limit(1 << 28, "bytes of header")
KEYS = Limit(1 << 16, "keys")
TENSORS = Limit(1 << 18, "tensors")
STRINGS = Limit(1 << 23, "strings in its arrays")
ARRAY_LENGTH = Limit(1 << 22, "entries in an array")
NAME_LENGTH = Limit(1 << 10, "bytes in a name")
DIMENSIONS = Limit(4, "dimensions")
EXTENT = Limit((1 << 31) - 1, "entries along an axis")
ALIGNMENT = Limit(1 << 21, "bytes of alignment")

STORED_DIMENSIONS = Limit(16, "axes")
STORED_TENSORS = Limit(1 << 21, "stored tensors")
SHARDS = Limit(1 << 14, "shards")
JSON_BYTES = Limit(1 << 28, "bytes of JSON")
JSON_VALUES = Limit(1 << 23, "JSON values")
NESTING = Limit(64, "levels of nesting")

VOCABULARY = Limit(1 << 22, "tokens in its vocabulary")
LAYERS = Limit(1 << 11, "layers")
WIDTH = Limit(1 << 22, "numbers in a row of activations")
HEADS = Limit(1 << 10, "heads in a layer")
HEAD_SIZE = Limit(1 << 10, "numbers in a head")
STATE_SIZE = Limit(256, "numbers in a key of a recurrent state")
EXPERTS = Limit(1 << 10, "experts in a layer")
TAPS = Limit(1 << 8, "taps in a convolution")
NGRAM = Limit(8, "tokens in a hashed n-gram")
NGRAM_HEADS = Limit(64, "hashes of n-grams")
SPARSE_TOKENS = Limit(1 << 16, "tokens that sparse attention reads")
CONTEXT = Limit(1 << 24, "tokens of context")
BATCH = Limit(1 << 20, "tokens in a batch")
"""The kernels count tokens x heads, tokens x experts and experts x groups of rows in 32 bits."""

TEMPLATE_BYTES = Limit(1 << 20, "bytes of chat template")
TEMPLATE_GROWTH = Limit(1 << 18, "characters that a chat template adds")
"""A rendered template may be this much longer than twice the length of the messages."""
TOKENIZER_GROWTH = Limit(16, "tokens for each byte of text")
RECIPE_BYTES = Limit(1 << 22, "bytes of recipe")
RULES = Limit(1 << 14, "rules")

MOST_EFFORT, MOST_PARALLEL = 8, 256
DEFAULT_PARALLEL, DEFAULT_QUEUE = 16, 256
"""The replies that are generated at once, and the requests that may wait beside them."""
DEFAULT_BATCH = 512
"""The tokens in a forward pass."""
CACHE_BITS = {"f16": 16, "q8_0": 8.5, "q4_0": 4.5}
"""The types of the KV cache, and the bits that each takes for a number."""
