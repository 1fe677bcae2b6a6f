"""Opens a model and the drafter that `--spec` names."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from mxtile.formats.gguf.hub_names import is_on_hub, model_path
from mxtile.native.backends import Backend
from mxtile.native.engine import Limits
from mxtile.native.placement import Placement
from mxtile.native.program import LazyProgram, Program
from mxtile.runtime.engine_options import EngineOptions
from mxtile.runtime.evaluation.references import token_difference
from mxtile.runtime.generation.context import Context
from mxtile.runtime.model import Model
from mxtile.runtime.speculation.draft_head import HeadContext, HeadDrafter
from mxtile.runtime.speculation.draft_model import ModelDrafter
from mxtile.runtime.speculation.drafter import Drafter
from mxtile.runtime.speculation.ngram import NgramDrafter
from mxtile.runtime.substitution import loaded_bytes
from mxtile.system.errors import MxtileError

OFF, NGRAM, MTP = "off", "ngram", "mtp"
SHORT_REPLY = 32
"""Up to this many tokens, converting tiles to the `cpu` layout takes longer than it saves."""

log = logging.getLogger(__name__)


def _draft_model(name: str, target: Model) -> Model:
    if not name or not (Path(name).exists() or is_on_hub(model_path(name))):
        raise MxtileError(f"{name!r}: no such file. --spec takes {NGRAM}, {MTP}, {OFF} or a smaller model's GGUF")
    draft = Model.load(Path(name))
    if difference := token_difference(target.file, draft.file):
        raise MxtileError(
            f"{name} cannot draft for {target.file.path}: {difference}. Choose a model with the same tokenizer"
        )
    return draft


class Method:
    """A drafting method for one model, possibly `off`, validated before any engine is opened."""

    def __init__(self, name: str, target: Model) -> None:
        if name == MTP and not target.has_draft:
            raise MxtileError(
                f"{target.file.path} has no multi-token-prediction head. Try --spec {NGRAM}, or a smaller model's GGUF"
            )
        self._name, self.target = name, target
        self._draft = None if name in (OFF, NGRAM, MTP) else _draft_model(name, target)

    def programs(self, threads: int, *, keep: bool = True) -> list[LazyProgram]:
        """What the back end has to run. With `keep`, weights that have to be converted stay so for `open`."""

        def program(model: Model) -> Program:
            return (model if keep else Model.of(model.file)).runnable_program(threads)

        return [partial(program, model) for model in (self.target, self._draft) if model]

    def placement(self, backend: Backend, options: EngineOptions, limits: Limits) -> Placement:
        """The model's own. A smaller model that drafts for it gets whatever room is left."""
        return self.target.placement(backend, limits, draft=self._name == MTP, streaming=options.streaming)

    def open(
        self, backend: Backend, options: EngineOptions, limits: Limits, stack: ExitStack, reply: int | None = None
    ) -> list[tuple[Context, Drafter | None]]:
        """A context and a drafter for each sequence. `reply` is the most tokens that will be generated, if known."""
        interleave, streaming = reply is None or reply > SHORT_REPLY, options.streaming
        if self._name != OFF and not backend.is_cpu:
            log.warning("on %s, speculation changes the logits' last bits, which may tip a near tie", backend.name)
        if streaming and self._draft:
            weights = loaded_bytes(self._draft.file, exact=False)
            streaming = replace(streaming, other_bytes=weights + self._draft.program.cache_bytes(limits.context))
        opened = self.target.open(
            backend,
            limits,
            activation_dtype=options.activation_dtype,
            draft=self._name == MTP,
            streaming=streaming,
            interleave=interleave,
        )
        contexts = list(map(stack.enter_context(opened).in_slot, range(limits.sequences)))
        if not self._draft:
            return [(context, self._drafter(context)) for context in contexts]
        small = replace(limits, pages=None, gpu_layers=None if limits.gpu_layers else limits.gpu_layers)
        own = stack.enter_context(self._draft.open(backend, small, interleave=interleave))
        rows = own.sequences.program.vocabulary, self.target.program.logits.width
        return [(context, ModelDrafter(own.in_slot(context.slot), *rows)) for context in contexts]

    def _drafter(self, context: Context) -> Drafter | None:
        if isinstance(context, HeadContext):
            return HeadDrafter(context)
        return NgramDrafter() if self._name == NGRAM else None
