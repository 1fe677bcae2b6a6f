"""The tests, which are llama-bench's, and the least work that each takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from mxtile.native.operands import KvCache
from mxtile.native.ops import KeepOutputs
from mxtile.native.program import Program
from mxtile.native.work import Work


@dataclass(frozen=True)
class Workload:
    """`pp` runs random tokens in batches, for the last one's logits; `tg` runs them singly. Neither samples.

    `gen` is a greedy reply to a prompt. `serve` is a reply to each of `clients` prompts, of `depth` tokens each.
    """

    kind: Literal["pp", "tg", "gen", "serve"]
    tokens: int
    depth: int = 0
    """The tokens that are in the KV cache before the clock starts."""
    clients: int = 1

    @property
    def name(self) -> str:
        is_served = self.kind == "serve"
        return f"pp{self.depth}+tg{self.tokens} x{self.clients}" if is_served else f"{self.kind}{self.tokens}"

    @property
    def label(self) -> str:
        return f"{self.name} @ d{self.depth}" if self.depth and self.kind != "serve" else self.name


def workloads(prompts: Sequence[int], generations: Sequence[int], depths: Sequence[int]) -> list[Workload]:
    """Every length at every depth. A length of 0 stands for no test."""
    found = []
    for depth in depths:
        found += [Workload("pp", count, depth) for count in prompts if count]
        found += [Workload("tg", count, depth) for count in generations if count]
    return list(dict.fromkeys(found))


def _passes(test: Workload, batch: int) -> Iterator[tuple[int, int, int]]:
    """The tokens, the position and the outputs of each forward pass."""
    end = test.depth + test.tokens
    for position in range(test.depth, end, batch):
        tokens = min(batch, end - position)
        yield tokens, position, tokens if test.kind == "tg" else int(position + batch >= end)


def work_by_op(program: Program, test: Workload, batch: int) -> list[Work]:
    """Each op's mean work per token of the test, with `batch` tokens in a pass."""
    passes, found, is_cut = list(_passes(test, batch)), [], False
    for op in program.ops:
        is_cut = is_cut or isinstance(op, KeepOutputs)
        alike: dict[tuple[int, int], int] = {}
        for tokens, position, outputs in passes:
            rows = outputs if is_cut else tokens
            key = rows, position + tokens - rows if isinstance(op.keeper.state, KvCache) else 0
            alike[key] = alike.get(key, 0) + 1
        found.append(sum((op.work(*key) * count for key, count in alike.items() if key[0]), Work()) * (1 / test.tokens))
    return found


def token_work(program: Program, test: Workload, batch: int) -> Work:
    return sum(work_by_op(program, test, batch), Work())
