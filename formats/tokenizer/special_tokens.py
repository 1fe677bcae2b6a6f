"""What the files beside a tokenizer.json add to its special tokens, in transformers' order of precedence."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mxtile.formats.text import optional_json
from mxtile.formats.tokenizer.keys import ROLE_IDS

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_NAME = re.compile(r"(?!add_)\w+_token")


def _token_text(token: Any) -> str | None:
    text = token["content"] if isinstance(token, dict) else token
    if not isinstance(text, str | None):
        raise ValueError(f"{token!r} is not the text of a token")
    return text or None


def _named(settings: Mapping[str, Any]) -> dict[str, str | None]:
    found = {
        name: token
        for name, token in settings.items()
        if name in ROLE_IDS or (_NAME.fullmatch(name) and isinstance(token, str | dict))
    }
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        found |= extra
    return {name: _token_text(token) for name, token in found.items()}


class SpecialTokens:
    def __init__(self, folder: Path, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        """`settings` is tokenizer_config.json. Two older files overrule it unless it has an `added_tokens_decoder`.

        `defaults` count for what no file sets.
        """
        older = optional_json(folder / "special_tokens_map.json")
        self._listed = {int(index): token for index, token in (settings.get("added_tokens_decoder") or {}).items()}
        self._numbered = {} if self._listed else optional_json(folder / "added_tokens.json")
        self._settings = {**defaults, **older, **settings} if self._listed else {**defaults, **settings, **older}
        self.named = _named(self._settings)
        """The texts of `bos_token` and the other named tokens. None where a file says that there is no such token."""
        self.ends = [text for file in (settings, older) if (text := _token_text(file.get("eos_token")))]
        """EOS according to each file."""

    def _special(self) -> Iterator[str]:
        """The special tokens' texts, in the order in which transformers numbers any that the vocabulary lacks."""
        listed = self._settings.get("extra_special_tokens") or self._settings.get("additional_special_tokens")
        unnamed = map(_token_text, listed) if isinstance(listed, list) else ()
        return filter(None, (*map(self.named.get, _STANDARD_NAMES), *self.named.values(), *unnamed))

    def _declared(self, known: Mapping[str, Any]) -> Iterator[tuple[int, Mapping[str, Any]]]:
        yield from self._listed.items()
        special = set(self._special())
        for text, index in self._numbered.items():
            if text not in known:
                yield int(index), {"content": text, "special": text in special, "normalized": text not in special}

    def added_tokens(self, tokenizer: Mapping[str, Any], rows: int) -> list[dict[str, Any]]:
        """tokenizer.json's added tokens plus the other files'. One without an id gets the next, if below `rows`."""
        vocab = tokenizer["model"]["vocab"]
        added = {token["content"]: token for token in tokenizer.get("added_tokens") or []}
        taken = {token["id"] for token in added.values()}
        for index, token in self._declared(added):
            flags = {flag: bool(token[flag]) for flag in _FLAGS if flag in token}
            if (text := token["content"]) in added:
                added[text] = added[text] | flags
            elif text and index not in taken:
                added[text] = {"id": index, "content": text, **dict.fromkeys(_FLAGS, False), **flags}
        free = max((*vocab.values(), *(token["id"] for token in added.values())), default=-1) + 1
        for text in self._special():
            if text not in added and (text in vocab or free < rows):
                index, free = (vocab[text], free) if text in vocab else (free, free + 1)
                added[text] = {"id": index, "content": text, **dict.fromkeys(_FLAGS, False), "special": True}
        return sorted(added.values(), key=lambda token: token["id"])
