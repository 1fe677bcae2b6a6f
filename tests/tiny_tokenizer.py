"""Small tokenizers, written as checkpoints hold them."""

import json
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path

from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer.vocabulary import tokenizer_metadata

CORPUS = (
    "the quick brown fox jumps over the lazy dog and then the other dog runs to the river "
    "hello world this is a small test of the tokenizer in which there is nothing interesting "
    "system user assistant what is the answer to the question that the user has in mind"
)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
MERGES = 40


def byte_alphabet() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


@cache
def _learn_merges(space: str) -> list[list[str]]:
    words = [[space, *word] for word in CORPUS.split()]
    merges = []
    while len(merges) < MERGES:
        (left, right), _ = Counter(pair for word in words for pair in pairwise(word)).most_common(1)[0]
        merges.append([left, right])
        for word in words:
            for index in range(len(word) - 1):
                if word[index : index + 2] == [left, right]:
                    word[index : index + 2] = [left + right]
    return merges


def added_token(index: int, content: str, special: bool = True) -> dict:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": content, **flags, "special": special}


def _write(folder: Path, specials: list[str], alphabet: list[str], space: str, parts: dict, config: dict) -> int:
    merges = _learn_merges(space)
    tokens = list(dict.fromkeys([*specials, *alphabet, *map("".join, merges)]))
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = {
        "version": "1.0",
        **dict.fromkeys(("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor")),
        "added_tokens": [added_token(index, content) for index, content in enumerate(specials)],
        **parts,
        "model": {"type": "BPE", **parts.get("model", {}), "vocab": vocab, "merges": merges},
    }
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE, **config}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return len(tokens)


def write_tokenizer(folder: Path) -> int:
    """A byte-level BPE with a chat template; BOS is 0 and EOS 2. Returns its size, which is no multiple of 16."""
    parts = {"pre_tokenizer": BYTE_LEVEL, "decoder": BYTE_LEVEL}
    config = {"bos_token": "<|begin|>", "eos_token": "<|im_end|>", "add_bos_token": True}
    return _write(folder, ["<|begin|>", "<|im_start|>", "<|im_end|>"], byte_alphabet(), "Ġ", parts, config)


def write_sentencepiece_tokenizer(folder: Path) -> int:
    """A BPE in Llama 2's manner, with byte fallback and a leading space; BOS is 1 and EOS 2. Returns its size."""
    bos, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    parts = {
        "normalizer": {
            "type": "Sequence",
            "normalizers": [
                {"type": "Prepend", "prepend": "▁"},
                {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
            ],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [bos, text],
            "pair": [bos, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {
            "type": "Sequence",
            "decoders": [
                {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"},
                {"type": "Fuse"},
                {"type": "Strip", "content": " ", "start": 1, "stop": 0},
            ],
        },
        "model": {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
    }
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefghijklmnopqrstuvwxyz"]
    config = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>"}}
    return _write(folder, ["<unk>", "<s>", "</s>"], alphabet, "▁", parts, config)


def edit_json(path: Path, **changed) -> None:
    """Sets top-level keys of a JSON file, which need not exist."""
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changed))


def text_model(folder: Path, write=write_tokenizer, padding: int = 0, **settings) -> ModelFile:
    """A model with a tokenizer and no tensors. `settings` go into tokenizer_config.json."""
    rows = write(folder) + padding
    edit_json(folder / "tokenizer_config.json", **settings)
    return ModelFile(folder / "model.gguf", tokenizer_metadata(folder, {}, rows), {})
