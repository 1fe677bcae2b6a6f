"""A table of hashed n-grams, whose rows one layer adds to the residual streams: its keys, its tensors and its ops."""

from functools import partial

import numpy as np

from mxtile.formats import limits, rows
from mxtile.formats.checkpoint.imported import concatenated
from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.operands import Buffer
from mxtile.native.ops import Convolution, EmbedNgrams, Inject, MatchStreams
from mxtile.runtime.architectures.base import Keys, hyperparameters
from mxtile.runtime.architectures.conversion import SECOND_EMBEDDING, Conversion
from mxtile.runtime.architectures.dimensions import SECOND_WIDTH
from mxtile.runtime.architectures.hyper_connections import STREAMS, HyperDecoder

LAYERS, LONGEST, HEADS = "ple.layers", "ple.ngram_size", "ple.heads_per_ngram"
TAPS, BOUNDARY, IMAGE = "ple.conv_kernel", "ple.eos_token_id", "ple.image_token_id"
HASHES = {
    "ple.layer_multipliers": "layer_multipliers",
    "ple.head_offsets": "ngram_heads_offsets",
    "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
}
"""The keys of the hashes' constants, and the tensors that a checkpoint has them in."""


def _hash_lengths(keys: Settings) -> dict[str, int]:
    longest = keys.count(LONGEST, least=2, limit=limits.NGRAM)
    heads = limits.NGRAM_HEADS.check((longest - 1) * keys.count(HEADS), keys.path)
    return dict(zip(HASHES, (longest, heads, heads), strict=True))


def ngram_keys(config: Settings, is_recurrent: list[bool]) -> Keys:
    if not (numbers := config.get("ple_layer_ids")):
        return {}
    if numbers not in ([layer + 1] for layer, fits in enumerate(is_recurrent) if fits):
        raise config.unsupported("ple_layer_ids", "an n-gram embedding in one layer, which has linear attention")
    ends = config.get("eos_token_id")
    first_end = Settings(config.path, {"eos_token_id": ends[0] if ends and isinstance(ends, list) else ends})
    keys = {
        LAYERS: np.array(numbers, np.int32) - 1,
        LONGEST: config.count("ngram_size", 3, least=2, limit=limits.NGRAM),
        HEADS: config.count("heads_per_ngram", 8),
        TAPS: config.count("ple_conv_kernel_size", 4, limit=limits.TAPS),
        BOUNDARY: first_end.count("eos_token_id", least=0),
    }
    width, (_, heads, _) = config.count("hidden_size"), _hash_lengths(Settings(config.path, keys)).values()
    if config.count("ple_embed_dim", width) != width or width % heads:
        raise config.unsupported("ple_embed_dim", f"an n-gram embedding whose {heads} heads make up hidden_size")
    return keys | {SECOND_WIDTH: width // heads}


def ngram_layer(keys: Settings, layers: int) -> int | None:
    listed = keys.get(LAYERS, np.empty(0))
    if not isinstance(listed, np.ndarray) or listed.size > 1 or not np.isin(listed, range(layers)).all():
        raise keys.unsupported(LAYERS, "an n-gram embedding in one layer")
    return int(listed[0]) if listed.size else None


def is_hashed_table(model: ModelFile, name: str) -> bool:
    return name == SECOND_EMBEDDING and hyperparameters(model).get(LAYERS) is not None


def convert_ngrams(tensors: Conversion, layer: int) -> None:
    keys, source, block = tensors.settings, tensors.layer_prefix(layer) + "ple.", f"blk.{layer}.ple_"
    for key, length in _hash_lengths(keys).items():
        tensors.keys[key] = tensors.integers(f"{source}ple_embedding.{HASHES[key]}", length)
    table = source + "ple_embedding.ngram_embedding."
    parts = tensors.config.count("split_ngram_parts", 512, limit=limits.SHARDS)
    names = [table + "weight"] if tensors.has(table + "weight") else [f"{table}shard_{n}.weight" for n in range(parts)]
    shards = [tensors.take(name, (*tensors.shape(name)[:1], keys.count(SECOND_WIDTH))) for name in names]
    tensors.put(SECOND_EMBEDDING, concatenated(shards))
    wide = keys.count(STREAMS) * (width := tensors.size.width)
    tensors.rename(source + "key_proj.weight", block + "key.weight", wide, width)
    tensors.rename(source + "value_proj.weight", block + "value.weight", width, width)
    for norm in ("norm_key", "norm_query", "norm_conv"):
        tensors.gain(f"{source}{norm}.weight", f"{block}{norm}.weight", wide)
    taps = tensors.take(source + "conv1d.weight", (wide, 1, keys.count(TAPS)))
    tensors.put(block + "conv1d.weight", rows.as_matrix(taps))


def add_ngram_lookup(decoder: HyperDecoder) -> Buffer:
    """Adds the lookup, which belongs with the tokens' embedding. Returns its rows."""
    keys, out = decoder.keys, Buffer("n-grams", decoder.size.width)
    keys.count(IMAGE, 0, least=0)  # It stands for an image's tokens, and text has none.
    height = decoder.tensors.shape(SECOND_EMBEDDING)[0]
    table = decoder.tensors.weight(SECOND_EMBEDDING, height, keys.count(SECOND_WIDTH))
    multipliers, offsets, sizes = (keys.integers(key, length) for key, length in _hash_lengths(keys).items())
    decoder.ops.append(EmbedNgrams(out, table, multipliers, offsets, sizes, keys.count(BOUNDARY, least=0)))
    return out


def add_ngrams(decoder: HyperDecoder, layer: int, ngrams: Buffer) -> None:
    """Each stream gets the n-grams' value as far as it matches their key, and a dilated convolution of that."""
    block, stream = f"blk.{layer}.ple_", decoder.begin_stage(None)
    key, value = decoder.project(ngrams, block, {"key": stream.width, "value": ngrams.width})
    normalize = partial(decoder.normalize, groups=decoder.streams)
    query = normalize(block + "norm_query", stream)
    match, gated = decoder.buffer("match", decoder.streams), decoder.buffer("gated n-grams", stream.width)
    decoder.ops.append(MatchStreams(match, query, normalize(block + "norm_key", key)))
    decoder.ops.append(Inject(gated, value, match, accumulate=False))
    normed, gap = normalize(block + "norm_conv", gated), decoder.keys.count(LONGEST)
    own = decoder.tensors.values(block + "conv1d.weight", stream.width, decoder.keys.count(TAPS, limit=limits.TAPS)).T
    taps = np.zeros(((len(own) - 1) * gap + 1, stream.width), np.float32)
    taps[::gap] = own
    decoder.ops += [Inject(stream, value, match), Convolution(stream, normed, taps, activation="silu", accumulate=True)]
