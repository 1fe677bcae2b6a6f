"""The speed of a greedy reply to a real prompt, on which speculation can be judged."""

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import replace

from mxtile.formats.tokenizer.encoding import Tokenizer
from mxtile.native.work import Work
from mxtile.runtime.benchmark import accuracy
from mxtile.runtime.benchmark.models import TURN_TOKENS, ModelSubject, Setting
from mxtile.runtime.benchmark.turns import Run, Stopwatch
from mxtile.runtime.benchmark.workloads import Workload
from mxtile.runtime.generation.conversation import Conversation
from mxtile.runtime.generation.generator import Generator
from mxtile.runtime.generation.sampling import Sampler, Sampling
from mxtile.runtime.model import Model
from mxtile.runtime.speculation.pacing import Speculation
from mxtile.system.errors import MxtileError


def gather_prompt(model: Model, blocks: Iterable[str]) -> str:
    return Conversation(model.file, Tokenizer(model.file), raw=True).gather(blocks, model.trained_context, "shorten it")


class ReplySubject(ModelSubject):
    """Times a greedy reply. Every sample learns its draft lengths afresh, as `mxtile run` does."""

    def __init__(self, model: Model, setting: Setting, longest: int, text: str) -> None:
        self._tokenizer = Tokenizer(model.file)
        self._conversation = Conversation(model.file, self._tokenizer)
        self._prompt = self._conversation.prompt(text)
        self._sampler = Sampler(Sampling(temperature=0), 0, self._tokenizer.banned_ids(model.program.logits.width))
        super().__init__(model, setting, max(accuracy.PROBE_TOKENS, len(self._prompt) + 1 + longest))
        self.setup = replace(self.setup, prompt_hash=hashlib.sha256(text.encode()).hexdigest()[:16])

    def work(self, test: Workload) -> Work | None:
        return None if self.drafter else super().work(replace(test, kind="tg", depth=len(self._prompt)))

    def run(self, test: Workload) -> Run:
        if self.context.store:  # The expert cache should have seen only the prompt, as in `mxtile run`.
            self.context.store.clear()
            self.context.rewind(0)
        speculation = Speculation(self.drafter) if self.drafter else None
        generator = Generator(self.context, self._tokenizer, self._sampler, 1 + test.tokens, (), speculation)
        generator.turn_end = self._conversation.turn_end
        reply, tokens = generator.start_tokens(self._prompt)
        watch = Stopwatch(self.context.store)
        while True:
            yield
            with watch.running():
                turn = list(itertools.islice(tokens, TURN_TOKENS))
            watch.note_tokens(turn)
            if len(turn) < TURN_TOKENS:
                break
        if not reply.decoded:
            raise MxtileError(f"{self.model.file.path} replies with nothing, so there is nothing to time")
        return replace(watch.sample(reply.decoded), drafted=reply.drafted, accepted=reply.accepted)
