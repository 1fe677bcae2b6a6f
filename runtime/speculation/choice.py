"""From what `--spec` says to a drafter."""

from contextlib import ExitStack
from pathlib import Path

from mxtile.formats.errors import MxtileError
from mxtile.native.backends import Backend
from mxtile.native.program import Limits
from mxtile.runtime.comparable import token_difference
from mxtile.runtime.model import Model
from mxtile.runtime.speculation.draft_model import ModelDrafter
from mxtile.runtime.speculation.drafter import Drafter
from mxtile.runtime.speculation.ngram import NgramDrafter

OFF, NGRAM, MTP = "off", "ngram", "mtp"


class Method:
    """A way to draft for one model, checked but not yet opened."""

    def __init__(self, name: str, target: Model) -> None:
        self.name, self._target, self._draft = name, target, None
        if name == NGRAM:
            return
        if not Path(name).exists():
            raise MxtileError(f"{name}: no such file. --spec takes {NGRAM}, {MTP}, {OFF} or a smaller model's GGUF")
        self._draft = Model.load(Path(name))
        if difference := token_difference(target.file, self._draft.file):
            raise MxtileError(
                f"{name} cannot draft for {target.file.path}: {difference}. Choose a model with the same tokenizer"
            )

    def open(self, backend: Backend, limits: Limits, stack: ExitStack) -> Drafter:
        if not self._draft:
            return NgramDrafter()
        context = stack.enter_context(self._draft.open(backend, limits))
        return ModelDrafter(context, self._draft.program.vocabulary, self._target.program.logits.width)


def method_for(name: str, target: Model) -> Method | None:
    return None if name == OFF else Method(name, target)
