"""The sound files that the fuzzers start from. Each is made once, when first needed."""

import json
import shutil
from functools import cache

from mxtile.formats.gguf.reader import open_gguf
from tests import quantized_checkpoints as styles
from tests.foreign_files import Type, requantize
from tests.fuzzing.judge import sound
from tests.importance_files import importance_for, write_importance, write_older_importance
from tests.runtime.variants import VARIANTS
from tests.tiny_models import write_checkpoint
from tests.tiny_tokenizer import CORPUS, write_sentencepiece_tokenizer, write_tokenizer

SMALL = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 330, "num_attention_heads": 2}
STYLES = {
    "modelopt": (styles.modelopt, None),
    "compressed": (styles.compressed, {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}),
    "mxfp4": (styles.mxfp4, {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}),
    "fp8": (styles.fp8((32, 32), name="weight_scale_inv"), {"quant_method": "fp8", "weight_block_size": [32, 32]}),
}
STORAGES = (("mxfp6", "tile"), ("nvfp4", "cpu"), ("mxfp4", "ggml"), ("mxfp8", "tile"), ("nvfp4", "ggml"))
BENCH = ("-p", 0, "-n", 1, "-r", 1, "-t", 1)


class Originals:
    def __init__(self, folder, variants=tuple(VARIANTS)):
        self.folder, self.variants = folder, variants
        self.text = folder / "text.txt"
        self.text.write_text(CORPUS)
        for name in ("checkpoint", "quantized", "gguf", "unrounded", "foreign", "importance", "logits", "report"):
            setattr(self, name, cache(getattr(self, name)))

    def checkpoint(self, variant):
        tokenizer = write_sentencepiece_tokenizer if variant.startswith(("mistral", "gemma")) else write_tokenizer
        sizes = SMALL | VARIANTS[variant] | {"num_key_value_heads": 1}
        sizes |= {"mamba_n_heads": 8} if variant.startswith("granite") else {}  # They add up to twice the width.
        return write_checkpoint(self.folder / variant, tokenizer=tokenizer, **sizes)

    def quantized(self, name):
        folder, twin = (shutil.copytree(self.checkpoint("llama"), self.folder / (name + end)) for end in ("", "-twin"))
        styles.quantize_checkpoint(folder, twin, {"proj": STYLES[name][0]}, STYLES[name][1])
        return folder

    def gguf(self, variant):
        recipe, layout = STORAGES[list(VARIANTS).index(variant) % len(STORAGES)]
        if variant in ("qwen3-yarn-biased", "phi3-window"):  # llama.cpp has no place for the biases, or the window.
            layout = "tile"
        path = self.folder / f"{variant}.gguf"
        sound(
            "quantize",
            self.checkpoint(variant),
            "--calibration",
            "none",
            "--recipe",
            recipe,
            "--layout",
            layout,
            "-o",
            path,
        )
        sound("run", path, "-p", "a", "-n", 1)  # Or the kernels could be refusing everything.
        return path

    def unrounded(self, variant):
        path = self.folder / f"{variant}-bf16.gguf"
        sound("quantize", self.checkpoint(variant), "--recipe", "bf16", "-o", path)
        return path

    def foreign(self, variant):
        return requantize(self.gguf(variant), self.folder / f"{variant}-foreign.gguf", Type.Q4_1)

    def importance(self, is_older):
        write = write_older_importance if is_older else write_importance
        return write(self.folder / f"importance-{is_older}", importance_for(open_gguf(self.gguf("llama"))))

    def logits(self):
        path = self.folder / "logits.kld"
        sound(
            "eval", "-f", self.text, "--reference", self.gguf("llama"), "--save-reference", path, "-c", 8, "--chunks", 2
        )
        return path

    def report(self):
        return json.loads(sound("bench", self.gguf("llama"), *BENCH, "--json"))
