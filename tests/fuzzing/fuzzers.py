"""One fuzzer for each kind of file. Each writes a case into `folder`, uses it, and returns whether it was accepted."""

import json
import random
import shutil
import struct
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from mxtile.formats.checkpoint.files import INDEX, SMALL_FILES, WEIGHTS
from mxtile.formats.gguf.reader import StringArray, open_gguf
from mxtile.formats.quant.table import GGUF_TYPES, PlainFormat
from mxtile.formats.tokenizer import keys as tokenizer_keys
from mxtile.recipes.planning.recipe import PRESET_FOLDER, preset_names
from mxtile.system.errors import MxtileError
from mxtile.system.mapping import closing_mappings
from tests.fuzzing import mutations as mutate
from tests.fuzzing.judge import succeeds
from tests.fuzzing.originals import BENCH, STYLES
from tests.gguf_edits import write_tensors
from tests.runtime.variants import VARIANTS
from tests.tiny_models import CONFIGS, write_checkpoint, write_shards
from tests.tokenizer_families import AWKWARD, FAMILIES

RUN = ("-p", "the quick brown fox jumps over é🙂", "-n", 2, "-t", 2, "-s", 1, "--json")
GENERAL_KEYS = (
    *("general.alignment", "general.name", "general.file_type", "split.count", "split.no", "split.tensors.count"),
    *("mxtile.calibration", "mxtile.calibration.tokens", *tokenizer_keys.SAMPLING.values(), *tokenizer_keys.END_IDS),
    *(tokenizer_keys.SCORES, tokenizer_keys.ADD_SPACE_PREFIX, *tokenizer_keys.ROLE_IDS.values()),
)
ARCHITECTURE_KEYS = (
    *("expert_count", "expert_used_count", "expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("attention.sliding_window", "attention.sliding_window_pattern", "attention.recurrent_layers", "attention.scale"),
    *("rope.scaling.type", "rope.scaling.factor", "rope.scale_linear", "nextn_predict_layers", "logit_scale"),
)
CONFIG_KEYS = sorted(
    {key for config in (*CONFIGS.values(), *VARIANTS.values()) for key in config}
    | {"text_config", "quantization_config", "bos_token_id", "eos_token_id", "partial_rotary_factor", "rope_type"}
)
TOKENIZER_KEYS = (
    *("chat_template", "added_tokens_decoder", "extra_special_tokens", "additional_special_tokens", "bos_token"),
    *("add_bos_token", "eos_token_id", "do_sample", "piece_normalizer", "unk_token", *tokenizer_keys.SAMPLING),
)


def _use_gguf(rng, originals, path):
    out = ("-o", path.with_name("out.gguf"), "--force")
    evaluate = ("eval", path, "-f", originals.text, "-c", 20, "--chunks", 1)
    others = [
        ("inspect", path, "--tensors", "--verify"),
        ("inspect", path, rng.choice(["--tensors", "--json"])),
        ("repack", path, "--layout", rng.choice(["tile", "cpu", "ggml"]), *out),
        ("quantize", path, "--calibration", "none", "--recipe", rng.choice(["nvfp4", "keep", "mxfp8"]), *out),
        ("run", path, *RUN, *rng.choice([["--moe-stream"], ["--spec", "mtp"], ["--spec", "ngram"], ["--raw"]])),
        ("run", originals.gguf("llama"), *RUN, "--spec", path),
        (*evaluate, *rng.choice([[], ["--activations", "fp4"], ["--reference", originals.gguf("llama")]])),
    ]
    succeeds(*rng.choice(others))
    return succeeds("run", path, *RUN)


def _some_gguf(rng, originals):
    return rng.choice([originals.gguf, originals.gguf, originals.foreign])(rng.choice(originals.variants))


def _rewrite(path, metadata, tensors):
    """False if the writer refuses, which leaves nothing to read."""
    try:
        return write_tensors(path, *tensors, metadata=metadata)
    except (MxtileError, TypeError, ValueError, OverflowError, ZeroDivisionError, struct.error):
        return False


def _changed_metadata(rng, model, optional=()):
    metadata = {key: list(value) if isinstance(value, StringArray) else value for key, value in model.metadata.items()}
    for key in rng.sample([*metadata, *metadata, *optional], rng.choice((1, 1, 2))):
        metadata[key] = mutate.changed_value(rng, metadata.get(key, rng.choice([8, 1.0])))
        if rng.random() < 0.1:
            del metadata[key]
    if np.ndim(alignment := metadata.get("general.alignment", 0)) == 0 and not isinstance(alignment, str):
        metadata |= {"general.alignment": 8} if alignment > 1 << 20 else {}  # The writer would pad to it.
    return metadata


def _changed_tensors(rng, model):
    """Each has as many bytes as its shape and type call for."""
    tensors = list(model.tensors.values())
    for _ in range(rng.choice((1, 1, 2))):
        old = new = tensors.pop(rng.randrange(len(tensors)))
        shape, stem = list(old.shape), old.name.removesuffix(".weight")
        axis = rng.randrange(len(shape))
        shape[axis] = 1 + mutate.number_near(rng, shape[axis] - 1) % 1100
        match rng.randrange(7):
            case 0:
                continue
            case 1:
                new = replace(old, shape=tuple(rng.choice([shape, old.shape[::-1], (2, *old.shape), old.shape[-1:]])))
            case 2 | 3:
                format, layout = rng.choice(list(GGUF_TYPES.values()))
                new = replace(old, format=format, layout=layout)
            case 4:
                tensors.append(old)
                name = rng.choice([stem + end for end in (".scale", ".input_scale", ".bias", mutate.HOSTILE)])
                like = model.tensors[rng.choice(list(model.tensors))]
                new = replace(like, name=name, shape=rng.choice([(1,), old.shape[:1], like.shape]))
        data = rng.choice([rng.randbytes(999), b"\xff", b"\x7f", b"\0", new.read()[:32].tobytes() + rng.randbytes(99)])
        tensors.append(replace(new, read=np.resize(np.frombuffer(data, np.uint8), new.stored_bytes).view))
    return tensors


def gguf_bytes(rng, originals, folder):
    data = (path := _some_gguf(rng, originals)).read_bytes()
    first = min(tensor.place.offset for tensor in open_gguf(path).tensors.values())
    span = rng.choice([(0, 24), (0, 900), (0, first), *2 * [(data.index(b"token_embd.weight") - 8, first)]])
    (folder / "a.gguf").write_bytes(mutate.changed_bytes(rng, data, *span))
    return _use_gguf(rng, originals, folder / "a.gguf")


def gguf_keys(rng, originals, folder):
    model = open_gguf(_some_gguf(rng, originals))
    own = (f"{model.metadata['general.architecture']}.{key}" for key in ARCHITECTURE_KEYS)
    path = _rewrite(folder / "a.gguf", _changed_metadata(rng, model, (*GENERAL_KEYS, *own)), model.tensors.values())
    return path and _use_gguf(rng, originals, path)


def gguf_tensors(rng, originals, folder):
    model = open_gguf(_some_gguf(rng, originals))
    metadata = {**model.metadata, "general.alignment": rng.choice([8, 32])}
    path = _rewrite(folder / "a.gguf", metadata, _changed_tensors(rng, model))
    return path and _use_gguf(rng, originals, path)


def _extreme(rng, tensor):
    """With other scales in its header, or some other numbers or block scales."""
    data = tensor.read().copy()
    if tensor.layout.header_bytes and rng.random() < 0.6:
        data[:8].view(np.float32)[rng.randrange(2)] = rng.choice(mutate.EXTREMES)
    elif isinstance(tensor.format, PlainFormat):
        values = tensor.format.decode(data).copy()
        values[:: rng.choice([1, 61, values.size])] = rng.choice(mutate.EXTREMES)
        data = tensor.format.encode(values)
    else:
        data[tensor.layout.header_bytes :: rng.choice([1, 3])] = rng.choice([0, 1, 0x7B, 0x7E, 0xF0, 0xFE])
    return replace(tensor, read=data.view)


def extreme_numbers(rng, originals, folder):
    """Sound files with finite numbers, whose products and quotients need not be."""
    variant = rng.choice(originals.variants)
    model = open_gguf(rng.choice([originals.gguf, originals.unrounded])(variant))
    metadata = {key: value for key, value in model.metadata.items() if "checksum" not in key}
    fractions, tensors = [key for key, value in metadata.items() if isinstance(value, float)], dict(model.tensors)
    metadata |= {key: abs(rng.choice(mutate.EXTREMES)) for key in rng.sample(fractions, rng.choice((0, 0, 1, 2)))}
    for name in rng.sample(list(tensors), rng.choice((0, 1, 1, 3))):
        tensors[name] = _extreme(rng, tensors[name])
    path = _rewrite(folder / "a.gguf", metadata, tensors.values())
    options = ("--recipe", rng.choice(preset_names()), "--layout", rng.choice(["tile", "ggml"]))
    if rng.random() < 0.2:
        options += ("--calibration", originals.text, "--calibration-tokens", 256)
    succeeds("quantize", path, "--calibration", "none", "-o", folder / "b.gguf", *options)
    return _use_gguf(rng, originals, path)


def _use_checkpoint(rng, folder, *options):
    options = options or ("--recipe", rng.choice(["mxfp6", "nvfp4", "keep", "bf16"]))
    return succeeds("quantize", folder, "--calibration", "none", "-o", folder / "a.gguf", *options) and succeeds(
        "run", folder / "a.gguf", *RUN
    )


def odd_shapes(rng, originals, folder):
    """Models whose sizes agree with each other, so that they reach native code."""
    name, groups, experts = rng.choice(list(CONFIGS)), rng.randint(1, 3), rng.choice((1, 2, 3, 17))
    sizes = {key: rng.choice((1, 5, 32, 48, 64, 64, 96, 192)) for key in CONFIG_KEYS if key.endswith("iate_size")}
    sizes |= {"hidden_size": rng.choice((2, 17, 32, 64, 64, 96, 320)), "head_dim": rng.choice((2, 8, 24, 32, 64, 256))}
    sizes |= {"num_key_value_heads": groups, "num_attention_heads": groups * rng.choice((1, 2, 7))}
    sizes |= {"num_experts": experts, "num_local_experts": experts, "num_experts_per_tok": rng.randint(1, experts)}
    sizes |= {"linear_num_key_heads": groups, "linear_num_value_heads": groups * rng.randint(1, 3)}
    sizes |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), rng.choice((1, 7, 32, 33)))
    sizes |= {"linear_conv_kernel_dim": rng.choice((1, 2, 40)), "sliding_window": rng.choice((1, 2, 1 << 30))}
    sizes = {key: size for key, size in sizes.items() if key in CONFIGS[name] or key.endswith("_dim")}
    write_checkpoint(folder, name, vocab_size=rng.choice((299, 300, 321)), num_hidden_layers=2, **sizes)
    options = ("--recipe", rng.choice(preset_names()), "--layout", rng.choice(["tile", "cpu", "ggml"]))
    if rng.random() < 0.15:
        options += ("--calibration", originals.text, "--calibration-tokens", 64)
    return _use_checkpoint(rng, folder, *options) and _use_gguf(rng, originals, folder / "a.gguf")


def _copy(source, folder):
    return shutil.copytree(source, folder, dirs_exist_ok=True)


def config(rng, originals, folder):
    _copy(originals.checkpoint(rng.choice(originals.variants)), folder)
    mutate.change_json_file(rng, folder / "config.json", CONFIG_KEYS)
    return _use_checkpoint(rng, folder)


def _change_safetensors(rng, path):
    data = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    header, body = json.loads(data[8:end]), data[end:]
    entry = header[rng.choice([name for name in header if name != "__metadata__"])]
    match rng.randrange(6):
        case 0:
            return path.write_bytes(mutate.changed_bytes(rng, data, 0, rng.choice([8, end])))
        case 1:
            start, stop = entry["data_offsets"]
            body = body[:start] + rng.choice([rng.randbytes(stop - start), bytes(stop - start)]) + body[stop:]
        case 2:  # The size stays right.
            entry["shape"] = rng.choice([entry["shape"][::-1], [1, *entry["shape"]], [int(np.prod(entry["shape"]))]])
            entry["dtype"] = rng.choice([entry["dtype"], "F16", "F32", "U8", "I32", "F8_E5M2", "F8_E8M0"])
        case _:
            header = mutate.changed_json(rng, header)
    return path.write_bytes(struct.pack("<Q", len(text := json.dumps(header).encode())) + text + body)


def safetensors(rng, originals, folder):
    _change_safetensors(rng, _copy(originals.checkpoint(rng.choice(originals.variants)), folder) / WEIGHTS)
    return _use_checkpoint(rng, folder)


def shard_index(rng, originals, folder):
    write_shards(_copy(originals.checkpoint("llama"), folder))
    mutate.change_json_file(rng, folder / INDEX)
    return _use_checkpoint(rng, folder)


def quantized_checkpoint(rng, originals, folder):
    _copy(originals.quantized(rng.choice(list(STYLES))), folder)
    if rng.random() < 0.6:
        _change_safetensors(rng, folder / WEIGHTS)
    else:
        whole = json.loads((folder / "config.json").read_text())
        keys = ("quant_algo", "group_size", "config_groups", "weight_block_size", "format", "bits", "quantization")
        declared = mutate.changed_json(rng, whole.pop("quantization_config"), keys)
        apart = {"hf_quant_config.json": {"quantization": declared}, "config.json": whole}
        for name, content in rng.choice([apart, {"config.json": whole | {"quantization_config": declared}}]).items():
            (folder / name).write_text(json.dumps(content))
    return _use_checkpoint(rng, folder)


def tokenizer_files(rng, originals, folder):
    rows = len(rng.choice(list(FAMILIES.values())).write(folder).metadata[tokenizer_keys.TOKENS])
    write_checkpoint(folder, tokenizer=lambda _: rows, hidden_size=64, intermediate_size=64, num_hidden_layers=1)
    small = [
        name for name in SMALL_FILES if "token" in name or name in ("generation_config.json", "chat_template.json")
    ]
    name = rng.choice([*small, *2 * ["tokenizer_config.json"], *6 * ["tokenizer.json"]])
    mutate.change_json_file(rng, folder / name, TOKENIZER_KEYS)
    return _use_checkpoint(rng, folder) and succeeds("run", folder / "a.gguf", *RUN, "-c", 999, "-p", AWKWARD[5])


def chat_template(rng, originals, folder):
    model, source = open_gguf(originals.gguf("llama")), rng.choice(list(FAMILIES.values())).template
    words = (" * 9**9", ".__class__", "|attr('__init__')", "{% include 'a' %}", "self", "|map('format')", "lipsum(99)")
    source = mutate.changed_text(rng, source, words).encode(errors="replace").decode()
    path = _rewrite(folder / "a.gguf", {**model.metadata, tokenizer_keys.CHAT_TEMPLATE: source}, model.tensors.values())
    return succeeds("run", path, *RUN, "-c", 999)


def recipe(rng, originals, folder):
    text = (PRESET_FOLDER / f"{rng.choice(preset_names())}.toml").read_text()
    text = "\n".join(line for line in text.splitlines() if not line.startswith("#"))
    words = ("bpw = 5\n", "[[rules]]", "auto", "keep", "[!", "[z-a]", "\\u001b", "\\n", "1979-05-27", "nan", "9" * 400)
    (folder / "a.toml").write_bytes(mutate.changed_text(rng, text, words).encode(errors="surrogatepass"))
    succeeds("recipes", folder / "a.toml", *rng.choice([[], ["--json"]]))
    options = rng.choice([["--dry-run"], ["--save-recipe", folder / "b.toml", "-o", folder / "a.gguf"]])
    return succeeds(
        "quantize", originals.checkpoint("llama"), "--calibration", "none", "--recipe", folder / "a.toml", *options
    )


def importance_matrix(rng, originals, folder):
    source, path = originals.importance(is_older := rng.random() < 0.4), folder / "imatrix"
    if is_older or rng.random() < 0.3:
        path.write_bytes(mutate.changed_bytes(rng, source.read_bytes(), 0, rng.choice([40, 400, None])))
    elif rng.random() < 0.2:
        _rewrite(path, _changed_metadata(rng, model := open_gguf(source)), model.tensors.values())
    else:
        _rewrite(path, (model := open_gguf(source)).metadata, _changed_tensors(rng, model))
    return succeeds(
        "quantize", originals.checkpoint("llama"), "--calibration", "none", "--imatrix", path, "-o", folder / "a.gguf"
    )


def logits_file(rng, originals, folder):
    data = mutate.changed_bytes(rng, originals.logits().read_bytes(), 0, rng.choice([20, 84, 100, None]))
    (folder / "a.kld").write_bytes(data)
    return succeeds("eval", originals.gguf("llama"), "-f", originals.text, "--reference", folder / "a.kld")


def baseline(rng, originals, folder):
    report = originals.report()
    (result,) = report["results"]
    matters = {key: result[key] for key in ("model", "samples", "test", "depth", "threads", "backend", "fault")}
    changed = mutate.changed_json(rng, {"machine": {"cpu": report["machine"]["cpu"]}, "results": [matters]})
    (folder / "a.json").write_text(json.dumps(changed))
    options = ("--format", rng.choice(["table", "md", "csv", "json"]), *rng.choice([[], ["--fail-below", 1e-9]]))
    return succeeds("bench", originals.gguf("llama"), *BENCH, "--baseline", folder / "a.json", *options)


FUZZERS = {
    fuzzer.__name__: fuzzer
    for fuzzer in (
        *(gguf_bytes, gguf_keys, gguf_tensors, odd_shapes, config, safetensors, shard_index, quantized_checkpoint),
        *(tokenizer_files, chat_template, recipe, importance_matrix, logits_file, baseline, extreme_numbers),
    )
}


def run_case(name, seed, originals):
    """The same name and seed give the same case."""
    with tempfile.TemporaryDirectory(dir=originals.folder) as folder, closing_mappings():
        return bool(FUZZERS[name](random.Random(f"{name} {seed}"), originals, Path(folder)))
