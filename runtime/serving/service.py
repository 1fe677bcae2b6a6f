"""A model that is open for many requests at once, with its scheduler on a thread of its own."""

import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import Self, cast

from mxtile.formats.limits import DEFAULT_PARALLEL
from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.native.backends import Backend
from mxtile.native.engine import Limits, pages_for
from mxtile.native.operands import PAGE_TOKENS
from mxtile.native.placement import Placement
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.generation.decoding import Decoding
from mxtile.runtime.generation.prefixes import LEAST_BATCH, PrefixCache
from mxtile.runtime.generation.scheduler import Scheduler, Slot
from mxtile.runtime.model import Model
from mxtile.runtime.serving.completion import Completion, Delta
from mxtile.runtime.serving.requests import Prepared, Prompter
from mxtile.runtime.speculation.method import OFF, Method
from mxtile.runtime.speculation.pacing import LONGEST_DRAFT, Speculation
from mxtile.runtime.substitution import loaded_bytes
from mxtile.system.errors import MxtileError
from mxtile.system.memory import memory_bytes
from mxtile.system.stopping import stop_flag

KV_SHARE, STREAMED_KV_SHARE = 0.5, 0.125
"""The default KV cache's share of the memory that the weights leave, or of all memory if experts are streamed."""
LEAST_KV_TOKENS, LEAST_GPU_KV_TOKENS, GPU_KV_TOKENS = 4096, 8192, 32768
"""A GPU allocates all of its KV cache at once, and a CPU only the pages that are used."""


@dataclass(frozen=True, kw_only=True)
class Capacity:
    parallel: int = DEFAULT_PARALLEL
    context: int | None = None
    """The most tokens in a request and its reply. 0 is the trained context, and None as much of it as fits."""
    kv_tokens: int | None = None
    """The tokens of KV cache that all requests share."""
    idle_tokens: int | None = None
    """Of those, how many the prefix cache keeps for requests to come."""
    speculation: str = OFF
    longest_draft: int = LONGEST_DRAFT


def _with_kv_size(model: Model, options: EngineOptions, capacity: Capacity, tokens: int) -> Limits:
    context = (
        min(model.trained_context, tokens) if capacity.context is None else capacity.context or model.trained_context
    )
    if capacity.kv_tokens is None:
        tokens = max(min(tokens, 2 * capacity.parallel * context), context)
    if tokens < context:
        raise MxtileError(
            f"a KV cache of {tokens} tokens cannot hold a context of {context}; raise --kv-size or lower -c"
        )
    batch = max(pages_for(options.batch), pages_for(LEAST_BATCH + capacity.parallel)) * PAGE_TOKENS
    return replace(options.limits(context), batch=batch, sequences=capacity.parallel, pages=pages_for(tokens))


def _halvings(tokens: int) -> list[int]:
    return [tokens >> times for times in range((tokens // LEAST_GPU_KV_TOKENS).bit_length())]


def service_limits(method: Method, options: EngineOptions, capacity: Capacity, backend: Backend) -> Limits:
    """On a GPU, the default KV cache is halved until the model fits beside it, or else all but its experts."""
    sized = partial(_with_kv_size, model := method.target, options, capacity)
    if capacity.kv_tokens is not None:
        return sized(capacity.kv_tokens)
    if backend.is_cpu:
        memory, weights = memory_bytes(), loaded_bytes(model.file, exact=False)
        spare = STREAMED_KV_SHARE * memory if options.streaming else KV_SHARE * (memory - weights)
        return sized(max(int(spare) // max(model.program.cache_bytes(PAGE_TOKENS), 1) * PAGE_TOKENS, LEAST_KV_TOKENS))

    @cache
    def placed(tokens: int) -> Placement:
        return method.placement(backend, options, replace(sized(tokens), gpu_layers=None))

    whole = (tokens for tokens in _halvings(max(model.trained_context, GPU_KV_TOKENS)) if placed(tokens).is_whole)
    without_experts = (tokens for tokens in _halvings(GPU_KV_TOKENS) if placed(tokens).has_all_layers)
    return sized(next(chain(whole, without_experts), GPU_KV_TOKENS))


@dataclass
class Totals:
    """Of the replies that have ended."""

    replies: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0

    def add(self, decoding: Decoding) -> None:
        if (reply := decoding.reply).prefill_seconds:
            self.replies += 1
            self.prompt_tokens += len(reply.prompt_tokens)
            self.cached_tokens += reply.cached
            self.generated_tokens += reply.generated
            self.drafted_tokens += reply.drafted
            self.accepted_tokens += reply.accepted
            self.prefill_seconds += reply.prefill_seconds
            self.decode_seconds += reply.decode_seconds


class Service:
    """Any thread may start replies. Closing it ends those that are unfinished."""

    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        capacity: Capacity,
        prompter: Prompter | None = None,
        reply: int | None = None,
    ) -> None:
        """`reply` is the most tokens that it will ever generate, if that is known."""
        method = Method(capacity.speculation, model)
        self.backend = options.select_backend(method.programs(options.threads))
        self.limits = service_limits(method, options, capacity, self.backend)
        self.prompter = prompter or Prompter(model, Tokenizer(model.file), self.limits.context)
        self.prompter.context = self.limits.context
        if reply is None:
            self.prompter.tokenizer.warm_up()
        with ExitStack() as stack:
            opened = method.open(self.backend, options, self.limits, stack, reply)
            self._stack = stack.pop_all()
        slots = [
            Slot(context, Speculation(drafter, capacity.longest_draft) if drafter else None)
            for context, drafter in opened
        ]
        self.store, self.totals = slots[0].context.store, Totals()
        prefixes = PrefixCache(slots[0].context.sequences, capacity.idle_tokens)
        self.scheduler = Scheduler(slots, prefixes, self.totals.add)
        self._changed, self._stop = threading.Condition(), bytearray(1)
        self.failure: BaseException | None = None
        """Why it takes no more requests."""
        self._thread = threading.Thread(target=self._work, name="mxtile scheduler", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        scheduler, failure = self.scheduler, cast(BaseException, MxtileError("the model has been closed"))
        stop_flag.set(self._stop)
        try:
            while not self._stop[0]:
                scheduler.step()
                with self._changed:
                    self._changed.wait_for(lambda: scheduler.running or scheduler.waiting or self._stop[0])
        except KeyboardInterrupt:  # That is how an engine reports its stop flag.
            pass
        except BaseException as error:
            failure = error
        with self._changed:
            self.failure = failure
        for decoding in (*scheduler.running, *scheduler.waiting):
            decoding.error = failure
            decoding.close()

    def start(self, prepared: Prepared, wake: Callable[[], None], choice: int = 0, streams: bool = True) -> Completion:
        completion = Completion(prepared, *self.prompter.decoding(prepared, choice), wake, streams)
        with self._changed:
            if self.failure:
                raise self.failure
            self.scheduler.add(completion.decoding)
            self._changed.notify()
        return completion

    def follow(self, prepared: Prepared, streams: bool = True) -> "Followed":
        """Starts a reply for a thread that waits for it."""
        signals = queue.SimpleQueue[None]()
        return Followed(self.start(prepared, partial(signals.put, None), streams=streams), signals)

    def close(self, *failure: object) -> None:
        with self._changed:
            self._stop[0] = 1
            self._changed.notify()
        self._thread.join()
        self._stack.__exit__(*failure or (None, None, None))  # type: ignore[arg-type]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close(*failure)


@dataclass(frozen=True)
class Followed:
    completion: Completion
    _signals: "queue.SimpleQueue[None]"

    @property
    def is_ready(self) -> bool:
        return not self._signals.empty()

    def __iter__(self) -> Iterator[Delta]:
        """Waits for the reply, bit by bit. It is cancelled if the iterator is left early."""
        try:
            while not self.completion.is_done:
                self._signals.get()
                yield from self.completion.read()
        finally:
            self.completion.cancel()

    def result(self) -> Completion:
        for _ in self:
            pass
        return self.completion
