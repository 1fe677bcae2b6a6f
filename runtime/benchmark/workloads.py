"""The tests, which are llama-bench's, and the least work that each takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from mxtile.formats.table import MXFP8, PlainFormat
from mxtile.native.program import Attention, DeltaNet, Embed, Experts, KeepOutputs, Op, Program, Weight, operands


@dataclass(frozen=True)
class Workload:
    """`pp` runs random tokens in batches, for the last one's logits; `tg` runs them singly. Neither samples.

    `gen` is a greedy reply to a prompt.
    """

    kind: Literal["pp", "tg", "gen"]
    tokens: int
    depth: int = 0
    """The tokens that are in the KV cache before the clock starts."""

    @property
    def name(self) -> str:
        return f"{self.kind}{self.tokens}"

    @property
    def label(self) -> str:
        return f"{self.name} @ d{self.depth}" if self.depth else self.name


def workloads(prompts: Sequence[int], generations: Sequence[int], depths: Sequence[int]) -> list[Workload]:
    """Every length at every depth. A length of 0 stands for no test."""
    found = []
    for depth in depths:
        found += [Workload("pp", count, depth) for count in prompts if count]
        found += [Workload("tg", count, depth) for count in generations if count]
    return list(dict.fromkeys(found))


@dataclass(frozen=True)
class Work:
    """Bytes to read from weights, the KV cache and states, and products to make. Activations count for nothing."""

    bytes: float = 0
    integer_products: float = 0
    float_products: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.bytes + other.bytes,
            self.integer_products + other.integer_products,
            self.float_products + other.float_products,
        )

    def __mul__(self, times: float) -> "Work":
        return Work(self.bytes * times, self.integer_products * times, self.float_products * times)

    @property
    def products(self) -> float:
        return self.integer_products + self.float_products


def product_work(weight: Weight, tokens: int, chosen: int = 1) -> Work:
    """Each token goes through `chosen` of its experts, which are taken to be equally likely."""
    products = tokens * chosen * weight.rows * weight.columns
    read = weight.data.size * (1 - (1 - chosen / weight.experts) ** tokens)
    is_float = isinstance(weight.format, PlainFormat) or weight.format is MXFP8
    return Work(read, 0 if is_float else products, products if is_float else 0)


def _op_work(op: Op, tokens: int, position: int) -> Work:
    if isinstance(op, Embed) or not tokens:
        return Work()
    if isinstance(op, Attention):
        seen = [min(end, op.window or end) for end in range(position + 1, position + tokens + 1)]
        return Work((seen[0] + tokens - 1) * op.position_bytes, 0, 2 * op.query.width * sum(seen))
    if isinstance(op, DeltaNet):  # A token reads the state by its key and its query, and adds to it.
        state = op.key_size * op.out.width
        return Work(op.state_bytes, 0, tokens * (3 * state + op.taps.size))
    chosen = op.top_k if isinstance(op, Experts) else 1
    return sum((product_work(weight, tokens, chosen) for weight in operands((op,), Weight)), Work())


def _passes(test: Workload, batch: int) -> Iterator[tuple[int, int, int]]:
    """The tokens, the position and the outputs of each forward pass."""
    end = test.depth + test.tokens
    for position in range(test.depth, end, batch):
        tokens = min(batch, end - position)
        yield tokens, position, tokens if test.kind == "tg" else int(position + batch >= end)


def work_by_op(program: Program, test: Workload, batch: int) -> list[Work]:
    """For one token of the test, on average, with `batch` tokens in a pass."""
    passes, found, is_cut = list(_passes(test, batch)), [], False
    for op in program.ops:
        is_cut = is_cut or isinstance(op, KeepOutputs)
        alike: dict[tuple[int, int], int] = {}
        for tokens, position, outputs in passes:
            key = outputs if is_cut else tokens, position if isinstance(op, Attention) else 0
            alike[key] = alike.get(key, 0) + 1
        found.append(sum((_op_work(op, *key) * count for key, count in alike.items()), Work()) * (1 / test.tokens))
    return found


def token_work(program: Program, test: Workload, batch: int) -> Work:
    return sum(work_by_op(program, test, batch), Work())
