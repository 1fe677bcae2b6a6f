"""What every op has in common."""

import re
from typing import ClassVar, Literal

from mxtile.native.operands import Buffer, State, Weight
from mxtile.native.work import Work

Activation = Literal["linear", "silu", "gelu", "sigmoid", "relu2", "clamped"]
"""`gelu` is the approximation by tanh, and `relu2` the square of ReLU. `clamped` is gpt-oss's, and acts on both
sides of a gated product: with g = min(gate, 7), that is g x sigmoid(1.702 g) x (1 + up, clipped to +-7)."""


class Op:
    """One step of a forward pass. The CPU engine has a struct `mx_KIND` for it, whose members are its attributes."""

    kind: ClassVar[str]
    """The name of its class in snake case."""

    def __init_subclass__(cls) -> None:
        cls.kind = re.sub(r"\B(?=[A-Z])", "_", cls.__name__).lower()

    @property
    def adds_to_output(self) -> bool:
        """Whether the op adds to what it writes, or writes only a part of it."""
        return getattr(self, "accumulate", False)

    @property
    def writes(self) -> tuple[Buffer, ...]:
        """Unless an op says otherwise, it writes its member `out`, and reads every other buffer among its members."""
        return (vars(self)["out"],)

    @property
    def reads(self) -> tuple[Buffer, ...]:
        sources = (value for name, value in vars(self).items() if isinstance(value, Buffer) and name != "out")
        return (*sources, *self.writes) if self.adds_to_output else tuple(sources)

    @property
    def weights(self) -> tuple[Weight, ...]:
        """The matrices that the op multiplies by."""
        return tuple(value for value in vars(self).values() if isinstance(value, Weight))

    @property
    def state(self) -> State | None:
        """The state that the op keeps for each sequence from one call to the next."""
        return None

    @property
    def keeper(self) -> "Op":
        """The op whose state this one works on."""
        return self

    def work(self, tokens: int, position: int) -> Work:
        """The cost of a batch that starts at `position`, which matters only to an op with a KV cache."""
        return sum((weight.work(tokens) for weight in self.weights), Work())
