"""Takes a model's tensors as the operands of ops, checking each shape against the hyperparameters."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from mxtile.formats.arrays import Floats, Shape
from mxtile.formats.model import ModelFile, Tensor
from mxtile.formats.quant.layouts import as_matrices
from mxtile.native.operands import Weight
from mxtile.system.errors import MxtileError


class Tensors:
    def __init__(self, model: ModelFile, expected: Iterable[str]) -> None:
        """`expected` names the tensors that `finish` will require to have been taken."""
        self._model, self._unused = model, dict.fromkeys(expected)

    def __contains__(self, name: str) -> bool:
        return name in self._model.tensors

    def shape(self, name: str) -> Shape:
        if name not in self:
            raise MxtileError(f"{self._model.path} lacks the tensor {name}. Download or quantize it again")
        return self._model.tensors[name].shape

    def _take(self, name: str, shape: Shape) -> Tensor:
        """Checks a tensor's shape and marks it as used. A single row may be stored as a vector."""
        if shape not in (found := self.shape(name), (1, *found)):
            raise MxtileError(
                f"{self._model.path}: tensor {name} has shape {list(found)}, but the file's hyperparameters "
                f"call for {list(shape)}. Download or quantize it again"
            )
        self._unused.pop(name, None)
        return self._model.tensors[name]

    def weight(self, name: str, *shape: int) -> Weight:
        tensor = self._take(name, shape)
        for sibling in self._model.siblings(name):
            self._unused.pop(sibling.name, None)
        scales = self._model.scales(name)
        return Weight(name, tensor.format, tensor.layout, *as_matrices(shape), tensor.read(), *scales)

    def halves(self, name: str, parts: Iterable[str], experts: int, rows: int, columns: int) -> list[Weight]:
        """The first and the last `rows` of each expert, under the names in `parts`. These are copies."""
        whole = self.weight(name, experts, 2 * rows, columns)
        if problem := whole.layout.shape_error((experts, rows, columns)):
            raise MxtileError(f"{self._model.path}: tensor {name} cannot be halved, as {problem}. Use --layout ggml")
        header, body = np.split(whole.data, [whole.layout.header_bytes])
        pieces = body.reshape(experts, 2, -1)
        return [
            replace(whole, name=part, rows=rows, data=np.concatenate([header, *pieces[:, half]]))
            for half, part in enumerate(parts)
        ]

    def values(self, name: str, *shape: int, factors: float | Floats = 1.0) -> Floats:
        self._take(name, shape)
        with np.errstate(all="ignore"):
            values = self._model.values(name) * factors
        if not np.isfinite(values).all():
            raise MxtileError(f"{self._model.path}: tensor {name} holds NaN or infinity. Get an intact copy")
        return values.reshape(shape)

    def optional_values(self, name: str, length: int) -> Floats | None:
        return self.values(name, length) if name in self else None

    def leave_out(self, *prefixes: str) -> None:
        """Lets the tensors whose names begin so go unused."""
        self._unused = {name: None for name in self._unused if not name.startswith(prefixes)}

    def finish(self) -> None:
        """Refuses a tensor that no op uses, since the model would be computed without it."""
        if self._unused:
            raise MxtileError(
                f"{self._model.path}: tensor {next(iter(self._unused))} has no place in the model as mxtile "
                "implements it. The file is damaged, or of a variant that is not supported"
            )
