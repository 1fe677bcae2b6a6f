"""The calibration tokens: excerpts of the user's text, built-in passages, and text that the model generates."""

import logging
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import count, cycle
from pathlib import Path

import numpy as np

from mxtile.formats.arrays import Ids
from mxtile.formats.model import ModelFile
from mxtile.formats.tokenizer.chat_template import ChatTemplate
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.formats.tokenizer.keys import CHAT_TEMPLATE
from mxtile.native.engine import DECODE_TOKENS, Limits, Span
from mxtile.native.program import Program
from mxtile.recipes.calibration.excerpts import read_excerpts, spread
from mxtile.recipes.calibration.low_memory import low_memory_sequences
from mxtile.recipes.calibration.stages import require_finite
from mxtile.runtime.architectures import trained_context, vocabulary_size
from mxtile.runtime.evaluation.chunks import text_tokens
from mxtile.runtime.generation.sampling import Sampler, Sampling
from mxtile.system.errors import MxtileError

SELF = "self"
TOKENS_PER_CHANNEL, FEWEST_TOKENS, MOST_TOKENS = 6, 2048, 8192
LENGTH, TEXTS_PER_BATCH = 256, 2
OWN_SHARE = 3 / 16
"""The share of sequences that are not from the user's file. One kind of text alone hurts the model on all others."""
CHARACTERS_PER_TOKEN = 8
"""More than prose or code needs. It sizes the excerpts of a long file that are tokenized."""
FEWEST_DISTINCT = 24
BATCH_SEQUENCES = 32
SAMPLING = Sampling(temperature=1.0, top_k=100, top_p=0.98, min_p=0.0, repeat_penalty=1.1)
OPENINGS, PASSAGES = (Path(__file__).with_name(f"{name}.toml") for name in ("openings", "passages"))
FIXED_DAY = datetime(2026, 12, 25)
"""Some chat templates tell the date, and a file's bytes must not depend on the day it was made."""

log = logging.getLogger(__name__)


def _default_tokens(model: ModelFile) -> int:
    """A token count in proportion to the widest matrix input. MoE models get the most, as experts split the tokens."""
    shapes = [tensor.shape for tensor in model.tensors.values()]
    wanted = max(TOKENS_PER_CHANNEL * shape[-1] if len(shape) < 3 else MOST_TOKENS for shape in shapes)
    return min(max(wanted, FEWEST_TOKENS), MOST_TOKENS)


def _from_file(path: Path, tokenizer: Tokenizer, texts: int, length: int) -> Ids:
    """Tokenizes at most `texts` sequences, spread evenly over the file."""
    text = read_excerpts(path, texts, length * CHARACTERS_PER_TOKEN)
    lead = [] if tokenizer.bos is None else [tokenizer.bos]
    if not text.strip():
        raise MxtileError(f"{path} is empty. Name a file of text, or use --calibration {SELF}")
    if sum(c < " " and c not in "\t\n\f" for c in text[: 1 << 16]) > min(len(text), 1 << 16) / 16:
        raise MxtileError(f"{path} is full of control characters, so it is not text. Name a file of plain text")
    ids, size = text_tokens(tokenizer, [text])[len(lead) :], length - len(lead)
    if len(ids) < length:
        raise MxtileError(
            f"{path} is too short: it has {len(ids)} tokens, and calibration needs at least {length}. "
            f"Use a longer text, or --calibration {SELF}"
        )
    return np.array([[*lead, *ids[piece]] for piece in spread(len(ids), min(texts, len(ids) // size), size)], np.int32)


def _chat_writer(model: ModelFile, tokenizer: Tokenizer) -> Callable[[Sequence[str]], str]:
    """Makes a function that sets out turns in the chat template or, failing that, with blank lines."""
    source = model.metadata.get(CHAT_TEMPLATE)

    def write(turns: Sequence[str]) -> str:
        nonlocal source
        messages = [{"role": role, "content": turn} for role, turn in zip(cycle(("user", "assistant")), turns)]
        try:
            if source:
                return ChatTemplate(str(source), tokenizer.role_texts, model.path, FIXED_DAY).render(messages) or " "
        except MxtileError as error:
            log.warning("%s: the chat template fails (%s), so calibration does without", model.path, error.__cause__)
            source = None
        return "".join(f"{turn}\n\n" for turn in turns)

    return write


def _passages(tokenizer: Tokenizer, write_chat: Callable[[Sequence[str]], str], texts: int, length: int) -> Ids:
    """At most `texts` sequences of the built-in passages. A passage with too many tokens loses its start."""
    lead = [] if tokenizer.bos is None else [tokenizer.bos]
    ids: list[int] = []
    size = length - len(lead)
    for entry in tomllib.loads(PASSAGES.read_text(encoding="utf-8"))["passages"]:
        if len(ids) < texts * size:
            text = write_chat(entry["chat"]) if "chat" in entry else entry["text"].rstrip() + "\n\n"
            ids += tokenizer.encode(text)[-(LENGTH // 2 if entry.get("short") else LENGTH) :]
    rows = [[*lead, *ids[text * size :][:size]] for text in range(min(texts, len(ids) // size))]
    return np.array(rows, np.int32).reshape(-1, length)


def _openings(tokenizer: Tokenizer, write_chat: Callable[[Sequence[str]], str]) -> list[list[int]]:
    entries = tomllib.loads(OPENINGS.read_text(encoding="utf-8"))["openings"]
    return [tokenizer.encode_prompt(entry.get("text") or write_chat([entry["ask"]])) for entry in entries]


@dataclass(frozen=True)
class Texts:
    """The calibration sequences. `of` checks the input, and `complete` does the slow generation."""

    model: ModelFile
    tokenizer: Tokenizer
    given: Ids
    """[texts, length], from the user's file and then from the passages."""
    generated: int
    """How many sequences the model is to generate."""
    openings: list[list[int]]
    effort: int

    @classmethod
    def of(cls, model: ModelFile, source: str, tokens: int | None, effort: int = 1) -> "Texts":
        """`source` is a file or `self`. Without `tokens`, their number is in proportion to the `effort`."""
        tokenizer, length = Tokenizer(model), min(LENGTH, trained_context(model))
        if tokens is not None and tokens < length:
            raise MxtileError(f"--calibration-tokens {tokens} is too few. Give at least {length}")
        wanted = (tokens or effort * _default_tokens(model)) // length
        given, own = np.empty((0, length), np.int32), wanted
        if source != SELF:
            own = round(wanted * OWN_SHARE)
            given = _from_file(Path(source), tokenizer, wanted - own, length)
            if (distinct := len(np.unique(given))) < FEWEST_DISTINCT:
                log.warning("%s has only %d different tokens, so little of it is used", source, distinct)
                given = given[: max(own, 1)]
                own = wanted - len(given)
            elif len(given) + own < wanted:
                log.warning("%s gives only %d of the %d tokens wanted", source, given.size, (wanted - own) * length)
        passages = _passages(tokenizer, write_chat := _chat_writer(model, tokenizer), own, length)
        given, generated = np.concatenate([given, passages]), own - len(passages)
        openings = _openings(tokenizer, write_chat) if generated else []
        if max([given.max(initial=0), *map(max, openings)]) >= vocabulary_size(model):
            raise MxtileError(f"{model.path}: its tokenizer makes tokens that its embedding lacks. Get an intact copy")
        return cls(model, tokenizer, given, generated, openings, effort)

    @property
    def length(self) -> int:
        return int(self.given.shape[1])

    @property
    def tokens(self) -> int:
        return (len(self.given) + self.generated) * self.length

    def _generate(self, out: Ids, first: int, program: Program, threads: int, beside: Path) -> Iterator[int]:
        """Generates sequences. Each starts with an opening prompt, and gets another after every stop token."""
        texts, banned = len(out), self.tokenizer.padding_ids(program.logits.width)
        samplers = [Sampler(SAMPLING, first + text, banned) for text in range(texts)]
        numbers: list[Iterator[int]] = [count(first + text, self.generated) for text in range(texts)]
        written: list[list[int]] = [[] for _ in range(texts)]
        logits = np.empty((texts, 0), np.float32)
        limits = Limits(self.length, texts, threads, sequences=texts, preload=False)
        with low_memory_sequences(program, limits, beside) as sequences:
            for position in range(self.length):
                for ids, sampler, row, opening in zip(written, samplers, logits, numbers, strict=True):
                    if len(ids) == position and ids and ids[-1] not in self.tokenizer.stop_ids:
                        require_finite(row, self.model.path)
                        ids.append(sampler.sample(row, ids))
                    elif len(ids) == position:
                        ids += self.openings[next(opening) % len(self.openings)]
                spans = [
                    Span([ids[position]], position, slot=slot, is_prefill=texts > DECODE_TOKENS)
                    for slot, ids in enumerate(written)
                ]
                logits = sequences.run(spans)[program.logits]
                yield texts
        out[:] = [ids[: self.length] for ids in written]

    def complete(self, out: Ids, program: Program, threads: int, beside: Path) -> Iterator[int]:
        """Fills `out` with all sequences, yielding counts of generated tokens. Scratch files go next to `beside`."""
        out[: len(self.given)], rest = self.given, out[len(self.given) :]
        for first in range(0, self.generated, BATCH_SEQUENCES):
            yield from self._generate(rest[first : first + BATCH_SEQUENCES], first, program, threads, beside)
