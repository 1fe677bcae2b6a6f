"""A checkpoint's tokenizer, chat template and generation settings as GGUF metadata."""

import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mxtile.formats import limits
from mxtile.formats.model import ModelFile
from mxtile.formats.text import optional_json, read_text
from mxtile.formats.tokenizer import keys
from mxtile.formats.tokenizer.bpe import loaded_vocabulary
from mxtile.formats.tokenizer.export import for_llama_cpp, pretokenizer_name
from mxtile.formats.tokenizer.file_names import GENERATION, OTHER_VOCABULARIES, SETTINGS, TOKENIZER
from mxtile.formats.tokenizer.keys import TokenType
from mxtile.formats.tokenizer.pretokenizers import FALLBACK, SPACE_MARK
from mxtile.formats.tokenizer.special_tokens import SpecialTokens
from mxtile.formats.tokenizer.steps import Json, confined_if_unusual, merge_pairs, steps
from mxtile.formats.tokenizer.vocabulary_files import read_vocabulary
from mxtile.system.errors import MxtileError
from mxtile.system.paths import require_inside, require_regular

UNMERGEABLE_SCORE = -1e9
_UNUSED_SETTINGS = {
    **dict.fromkeys(("typical_p", "num_beams", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "bad_words_ids", "begin_suppress_tokens", "sequence_bias"), 0),
    **dict.fromkeys(("stop_strings", "forced_bos_token_id", "exponential_decay_length_penalty", "dola_layers"), 0),
}
"""Unsupported settings of generation_config.json that affect transformers' sampling, with their neutral values."""
_GEMMA4_SHOWN = (
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>'),
)
"""Special tokens that llama.cpp's server must see in a reply to parse it. It does not see control tokens."""

log = logging.getLogger(__name__)


def _chat_template(folder: Path, settings: Json) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        require_inside(folder, path.name)  # Whatever it holds would be published with the model.
        require_regular(path)
        if not (text := read_text(path, limits.TEMPLATE_BYTES)).strip():
            raise MxtileError(f"{path} is empty. Download it again, or remove it")
        return text
    template = optional_json(folder / "chat_template.json").get("chat_template") or settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        name = "default" if "default" in template or not template else next(iter(template))
        if name != "default":
            log.warning("%s has no chat template named default, so the one named %s is kept", folder, name)
        template = template.get(name)
    if template is not None and not isinstance(template, str):
        raise MxtileError(f"{folder}: chat_template should be text or a list of named templates")
    limits.TEMPLATE_BYTES.check(len(template or ""), folder)
    return template


def _ids(config: Json, key: str) -> list[int]:
    """A setting that is one id, a list of them, or absent. Some configurations write -1 for none."""
    value = config.get(key)
    listed: list[Any] = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(item, int | float) and item == int(item) for item in listed):
        raise ValueError(f"{key} = {value!r} is not a token id or a list of ids")
    return [int(item) for item in listed if item >= 0]


def _is_byte_level(tokenizer: Json) -> bool:
    found = steps(tokenizer, "normalizer", "pre_tokenizer")
    return bool(tokenizer["model"].get("byte_level")) or any(step["type"] == "ByteLevel" for step in found)


def _post_processor_ids(tokenizer: Json, end: int) -> list[int]:
    """The ids that the post-processor puts at one end of a text, 0 or -1."""
    for step in steps(tokenizer, "post_processor"):
        if step["type"] == "TemplateProcessing":
            piece = step["single"][end]
            if "SpecialToken" in piece:
                piece = step["special_tokens"][piece["SpecialToken"]["id"]]
            return list(piece.get("ids", []))
    return []


def _adds_prefix_space(tokenizer: Json) -> bool:
    for step in steps(tokenizer, "normalizer", "piece_normalizer", "pre_tokenizer"):
        if step["type"] == "Metaspace":
            return step.get("add_prefix_space") is not False and "never" not in step.values()
        if step["type"] == "Prepend":
            return True
    return False


def _is_gemma4(tokenizer: Json) -> bool:
    added = {token["content"] for token in tokenizer["added_tokens"]}
    return added >= {"<|turn>", "<turn|>"} and not _adds_prefix_space(tokenizer)


def _token_table(tokenizer: Json, names: Mapping[int, str], rows: int) -> tuple[list[str], list[TokenType]]:
    tokens = [names.get(index, f"[PAD{index}]") for index in range(rows)]
    types = [TokenType.NORMAL if index in names else TokenType.UNUSED for index in range(rows)]
    for token in tokenizer["added_tokens"]:
        if token["id"] < rows:
            types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if not _is_byte_level(tokenizer):
        is_gemma4 = _is_gemma4(tokenizer)
        for index, text in enumerate(tokens):
            if re.fullmatch("<0x[0-9A-F]{2}>", text):
                types[index] = TokenType.BYTE
            elif text == tokenizer["model"].get("unk_token"):
                types[index] = TokenType.UNKNOWN
            elif is_gemma4:
                types[index] = TokenType.USER_DEFINED if text in _GEMMA4_SHOWN else types[index]
            elif types[index] == TokenType.USER_DEFINED:
                tokens[index] = text.replace(SPACE_MARK, " ")  # llama.cpp looks for these in the raw text.
    return tokens, types


def _byte_level_keys(tokenizer: Json) -> dict[str, Any]:
    name = pretokenizer_name(tokenizer)
    merges = [f"{left} {right}" for left, right in merge_pairs(tokenizer)]
    return {keys.MODEL: keys.BYTE_LEVEL, keys.PRE: name, keys.MERGES: merges, keys.CLEAN_SPACES: False}


def _gemma4_keys(tokenizer: Json) -> dict[str, Any]:
    merges = [f"{left} {right}" for left, right in merge_pairs(tokenizer)]
    return {keys.MODEL: keys.GEMMA4, keys.MERGES: merges, keys.ADD_SPACE_PREFIX: False}


def _sentencepiece_keys(tokenizer: Json, rows: int) -> dict[str, Any]:
    """llama.cpp joins the pair whose token scores highest, so a token scores minus the rank of its first merge."""
    vocab = tokenizer["model"]["vocab"]
    scores = np.full(rows, UNMERGEABLE_SCORE, np.float32)
    for rank, (left, right) in reversed(list(enumerate(merge_pairs(tokenizer)))):
        scores[vocab[left + right]] = -rank
    prefix = _adds_prefix_space(tokenizer)
    return {keys.MODEL: keys.SENTENCEPIECE, keys.PRE: FALLBACK, keys.SCORES: scores, keys.ADD_SPACE_PREFIX: prefix}


def _sampling_keys(generation: Json, path: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, key in keys.SAMPLING.items():
        if (value := generation.get(name)) is None:
            continue
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise MxtileError(f"{path}: {name} should be a number, not {value!r}")
        found[key] = np.int32(min(max(value, 0), 2**31 - 1)) if name == "top_k" else float(value)
    if generation.get("do_sample") is False:
        found[keys.SAMPLING["temperature"]] = 0.0
    elif generation.get("do_sample"):
        found.setdefault(keys.SAMPLING["temperature"], keys.NEUTRAL["temperature"])
    if suppressed := _ids(generation, "suppress_tokens"):
        found[keys.SUPPRESSED] = np.array(suppressed, np.int32)
    if unused := [name for name, neutral in _UNUSED_SETTINGS.items() if (generation.get(name) or neutral) != neutral]:
        log.warning("%s sets %s, which neither mxtile nor a GGUF has", path, " and ".join(unused))
    return found


def _numbered_tokens(tokenizer: Json, path: Path) -> dict[int, str]:
    """Each token's text by id. `tokenizers` renumbers added tokens itself, so `tokenizer` is updated to agree."""
    ids = (*tokenizer["model"]["vocab"].values(), *(token["id"] for token in tokenizer["added_tokens"]))
    limits.VOCABULARY.check(max(ids, default=0) + 1, path)
    try:
        vocab = confined_if_unusual(tokenizer, loaded_vocabulary, tokenizer)
    except ValueError as error:
        raise MxtileError(f"{path} is not a tokenizer that can be loaded: {error}") from error
    for token in tokenizer["added_tokens"]:
        token["id"] = vocab[token["content"]]
    return {index: text for text, index in vocab.items()}


def _check_rows(tokenizer: Json, names: Mapping[int, str], rows: int, needed: set[int], path: Path) -> None:
    """Checks for tokens beyond the embedding's rows: unneeded added tokens get a warning, and any others an error."""
    surplus = sorted(index for index in names if index >= rows)
    if not surplus:
        return
    problem = f"{path} has {max(names) + 1} tokens, but the model's embedding has only {rows} rows"
    if needed.intersection(surplus) or any(names[index] in tokenizer["model"]["vocab"] for index in surplus):
        raise MxtileError(f"{problem}; use the tokenizer that belongs to these weights")
    log.warning("%s; a prompt cannot use the added tokens from %s on", problem, names[surplus[0]])


def _role_ids(
    tokenizer: Json, special: SpecialTokens, names: Mapping[int, str], configs: Sequence[Json]
) -> dict[str, list[int]]:
    """Every id that some file gives for BOS, EOS and the other roles, the most authoritative first."""
    ids: dict[str | None, int] = {text: index for index, text in names.items()}
    roles = {}
    for role in keys.ROLE_IDS:
        found = [
            *(_post_processor_ids(tokenizer, 0) if role == "bos_token" else ()),
            ids.get(special.named.get(role), -1),
        ]
        found += [index for config in configs for index in _ids(config, f"{role}_id")]
        found += [ids.get(text, -1) for text in special.ends if role == "eos_token"]
        roles[role] = [index for index in dict.fromkeys(found) if index in names]
    return roles


def _template_tokens(special: SpecialTokens, names: Mapping[int, str], roles: Mapping[str, list[int]]) -> str:
    """The template's named tokens as JSON. Tokenizer files overrule config.json, which for Qwen names an unused BOS."""
    known = set(names.values())
    texts: dict[str, str | None] = {role: names[found[0]] for role, found in roles.items() if found}
    texts |= {name: text for name, text in special.named.items() if text is None or text in known}
    return json.dumps({name: text for name, text in sorted(texts.items()) if text}, ensure_ascii=False)


def _first_with(folders: Sequence[Path], *names: str) -> Path:
    """The first folder that has one of these files, or else the last."""
    return next((folder for folder in folders if any((folder / name).exists() for name in names)), folders[-1])


def _metadata(folders: Sequence[Path], config: Json, rows: int) -> dict[str, Any]:
    folder = _first_with(folders, SETTINGS, "special_tokens_map.json", "added_tokens.json")
    settings = optional_json(folder / SETTINGS)
    path, tokenizer, defaults = read_vocabulary(_first_with(folders, TOKENIZER, *OTHER_VOCABULARIES), settings)
    if (kind := tokenizer["model"].get("type", "BPE")) != "BPE":
        raise MxtileError(f"{path} is a {kind} tokenizer; only byte-level and SentencePiece-style BPE are supported")
    generation = optional_json(generation_path := _first_with(folders, GENERATION) / GENERATION)
    template = next(filter(None, (_chat_template(each, optional_json(each / SETTINGS)) for each in folders)), None)
    special = SpecialTokens(folder, settings, defaults)
    tokenizer["added_tokens"] = special.added_tokens(tokenizer, rows)
    names = _numbered_tokens(tokenizer, path)
    roles = _role_ids(tokenizer, special, names, (generation, config, config.get("text_config") or {}))
    in_template = {token["id"] for token in tokenizer["added_tokens"] if token["content"] in (template or "")}
    _check_rows(tokenizer, names, rows, {*roles["bos_token"], *roles["eos_token"], *in_template}, path)

    tokens, types = _token_table(tokenizer, names, rows)
    if _is_byte_level(tokenizer):
        metadata = _byte_level_keys(tokenizer)
    else:
        metadata = _gemma4_keys(tokenizer) if _is_gemma4(tokenizer) else _sentencepiece_keys(tokenizer, rows)
    metadata |= {keys.TOKENS: tokens, keys.TOKEN_TYPES: np.array(types, np.int32)}
    metadata |= {keys.ROLE_IDS[role]: found[0] for role, found in roles.items() if found and found[0] < rows}
    if stops := roles["eos_token"]:
        metadata |= {**dict(zip(keys.END_IDS, stops, strict=False)), keys.STOP_IDS: np.array(stops, np.int32)}
    for key, role, end in ((keys.ADD_BOS, "bos_token", 0), (keys.ADD_EOS, "eos_token", -1)):
        if (stated := settings.get(f"add_{role}", defaults.get(f"add_{role}"))) not in (None, True, False):
            raise ValueError(f"add_{role} should be true or false, not {stated!r}")
        metadata[key] = bool(roles[role]) and bool(_post_processor_ids(tokenizer, end) if stated is None else stated)
    metadata[keys.HUGGING_FACE] = json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":"))
    if template:
        metadata |= {keys.CHAT_TEMPLATE: template, keys.TEMPLATE_TOKENS: _template_tokens(special, names, roles)}
    return metadata | _sampling_keys(generation, generation_path)


def tokenizer_metadata(folder: Path, config: Mapping[str, Any], rows: int, tuned: Path | None = None) -> dict[str, Any]:
    """The keys of keys.py for the checkpoint in `folder`, with the vocabulary padded to the embedding's `rows`.

    The vocabulary, special tokens, template and generation settings in an adapter's folder, `tuned`, come first.
    """
    folders = [tuned, folder] if tuned else [folder]
    try:
        return for_llama_cpp(ModelFile(folder, _metadata(folders, config, rows), {}))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"an entry {error} is missing" if isinstance(error, KeyError) else error
        where = " or ".join(map(str, folders))
        raise MxtileError(
            f"{where}: one of the tokenizer's files or a *_token_id setting is malformed: {cause}"
        ) from error
