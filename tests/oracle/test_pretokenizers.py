"""Every pre-tokenizer that a GGUF can name, against llama-tokenize."""

import random
import subprocess
import zlib

import numpy as np
import pytest

from mxtile.formats.gguf.reader import open_gguf
from mxtile.formats.tokenizer import keys
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.pretokenizers import PRETOKENIZERS, RECENT, SYNONYMS
from tests.gguf_edits import write_gguf
from tests.oracle import llama_cpp
from tests.tiny_tokenizer import byte_alphabet
from tests.tokenizer_families import AWKWARD

pytestmark = pytest.mark.oracle

PARTS = [
    *"aAbZ019 \n\r\t.,!?'/()|`$+-_<[~éÉжЖǅ日本の한ㄅไ。，！…½٣€🙂\u00a0\u3000\u2003\u200c\ue000",  # noqa: RUF001
    *("'s", "'LL", "'Re", "  ", "     ", "\n\n", "1234567", "McDonald", " the", "<sentinel:12>", "IMGIMGABZ"),
]
MARKS = ["\u0301", "हिन्दी"]
MENDED_SINCE_9222 = {"tekken": MARKS, "gpt-4o": MARKS, "deepseek-v3": ["~"], "afmoe": ["~"]}
"""That build has other ids for these parts."""
REDEFINED_SINCE_9222 = {"glm4": "does not yet ignore merges for glm4", "pixtral": "takes pixtral for llama-bpe"}


def sample(name):
    left_out = MENDED_SINCE_9222.get(name, ()) if llama_cpp.is_build_9222() else ()
    parts = [part for part in (*PARTS, *MARKS) if part not in left_out]
    return "".join([*random.Random(0).choices(parts, k=2500), *([] if left_out else AWKWARD), " " * 70, "x  "])


def vocabulary(text, byte_level):
    """Any two neighbours can merge, and some runs of three, so that a cut in the wrong place changes the ids."""
    if byte_level:
        alphabet = byte_alphabet()
        runs = ["".join(alphabet[byte] for byte in text.encode())]
    else:
        runs = ["▁" + text.replace(" ", "▁").replace("\n", "\n▁"), text.replace(" ", "▁"), text.lower()]
        alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set("".join(runs)) - {"€"})]
    found = {run[at : at + size] for run in runs for size in (2, 3) for at in range(len(run) - size + 1)}
    longer = sorted((token for token in found if not {" ", "€"} & set(token)), key=lambda t: zlib.crc32(t.encode()))
    tokens = ["<unk>", "<s>", *alphabet, *longer, "Ġthe"]  # Only `ignore_merges` reaches the last.
    metadata = {"general.architecture": "llama", keys.MODEL: "gpt2", keys.TOKENS: tokens}
    metadata |= {keys.MERGES: [f"{token[:-1]} {token[-1]}" for token in longer]}
    metadata |= {keys.TOKEN_TYPES: np.int32([2, 3] + [1] * (len(tokens) - 2))}
    return metadata | {keys.ROLE_IDS["unk_token"]: 0, keys.ROLE_IDS["bos_token"]: 1}


def compare(folder, name, changed=None):
    text, path, file = sample(SYNONYMS.get(name, name)), folder / "vocabulary.gguf", folder / "sample.txt"
    metadata = vocabulary(text, PRETOKENIZERS[SYNONYMS.get(name, name)].byte_level) | {keys.PRE: name} | (changed or {})
    write_gguf(path, metadata, [], [])
    file.write_bytes(text.encode())
    trial = subprocess.run([llama_cpp.program("llama-tokenize"), "-m", path, "-p", "a"], capture_output=True)
    if b"unknown pre-tokenizer" in trial.stderr:
        assert name in RECENT or name in SYNONYMS
        pytest.skip(f"this llama.cpp is older than {name}")
    if name in REDEFINED_SINCE_9222 and llama_cpp.is_build_9222():
        pytest.skip(f"this llama.cpp {REDEFINED_SINCE_9222[name]}")
    assert Tokenizer(open_gguf(path), like_llama_cpp=True).encode_prompt(text) == llama_cpp.tokenize(path, file)


@pytest.mark.parametrize("name", [*PRETOKENIZERS, *(pytest.param(name, marks=pytest.mark.full) for name in SYNONYMS)])
def test_a_name_means_what_it_does_in_llama_cpp(tmp_path, name):
    compare(tmp_path, name)


def test_a_space_before_the_text(tmp_path):
    compare(tmp_path, "domyn-small", {keys.PREPEND_SCHEME: "first"})
