"""Finds the base's tensors that each of an adapter's LoRA layers changes, and checks that their shapes agree."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from mxtile.formats.arrays import Shape
from mxtile.formats.checkpoint.lora_settings import MERGE_WITH_PEFT, LoraSettings
from mxtile.formats.checkpoint.lora_tensors import Wrapper, shared_name
from mxtile.formats.checkpoint.merged_tensors import LowRank
from mxtile.formats.checkpoint.safetensors_file import StoredTensor
from mxtile.system.errors import MxtileError

WRONG_BASE = "Check that this is the base model that the adapter was trained on"

_FUSED = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
"""The matrices of each expert that transformers joins into one parameter as it loads them, in each spelling."""
_A_TAKES_INPUTS = (0, 19)
"""From this version of PEFT on, A's columns are the experts' inputs. Before, they were their middle axis."""

Parts = Mapping[str, StoredTensor]


@dataclass(frozen=True)
class _Target:
    shape: Shape
    names: tuple[str, ...]
    """The base's tensors that hold its rows, in order."""


@dataclass(frozen=True)
class LoraTargets:
    settings: LoraSettings
    layers: Mapping[Wrapper, Parts]
    shapes: Mapping[str, Shape]
    """The base's tensors, by their shared names."""

    def _parameter(self, wrapper: Wrapper) -> str | None:
        """What `target_parameters` has the layer adapt. The outermost layer has the module's last parameter."""
        targets = self.settings.names("target_parameters")
        named = {(f"{wrapper.module}.{target.rpartition('.')[2]}", target) for target in targets}
        names = {name for name, target in named if f".{name}".endswith(f".{target}") and self._target(name)}
        outermost_first = sorted(names, key=lambda name: (".down_proj" in name, name), reverse=True)
        if names and Wrapper(wrapper.module, len(names) - 1) not in self.layers:
            raise MxtileError(
                f"{self.settings.config.path}: target_parameters names {len(names)} parameters of {wrapper.module}, "
                "but the adapter has tensors for another number. Get an intact copy"
            )
        return outermost_first[wrapper.depth] if wrapper.depth < len(names) else None

    def _target(self, parameter: str) -> _Target | None:
        if (name := shared_name(parameter)) in self.shapes:
            return _Target(self.shapes[name], (name,))
        module, _, last = name.rpartition(".")
        for parts in _FUSED.get(last, ()):
            names: list[str] = []
            while (first := f"{module}.{len(names) // len(parts)}.{parts[0]}.weight") in self.shapes:
                names += [first.replace(f"{parts[0]}.weight", f"{part}.weight") for part in parts]
            if len(shapes := {self.shapes.get(each, ()) for each in names}) == 1 and len(shape := shapes.pop()) == 2:
                return _Target((len(names) // len(parts), len(parts) * shape[0], shape[1]), tuple(names))
        return None

    def _factors(self, wrapper: Wrapper) -> tuple[StoredTensor, StoredTensor]:
        parts = self.layers[wrapper]
        kind, some = "embedding " * ("embedding A" in parts), next(iter(parts.values()))
        wanted = {f"{kind}A", f"{kind}B"}
        wanted |= {role for role, key in (("magnitudes", "use_dora"), ("bias", "lora_bias")) if self.settings.flag(key)}
        if wanted != parts.keys():
            raise MxtileError(
                f"{some.path} holds {', '.join(sorted(parts))} for {wrapper.module}, but its config "
                f"calls for {', '.join(sorted(wanted))}. Get an intact copy"
            )
        a, b = parts[f"{kind}A"], parts[f"{kind}B"]
        if len(a.shape) > 2:
            raise MxtileError(
                f"{a.path}: {wrapper.module} is a convolution, which mxtile does not merge. {MERGE_WITH_PEFT}"
            )
        if len(a.shape) < 2 or len(b.shape) != 2 or 0 in (*a.shape, *b.shape):
            raise MxtileError(f"{a.path}: the tensors for {wrapper.module} are empty or no matrices. Save it again")
        return a, b

    def _is_transposed(self, wrapper: Wrapper, target: _Target) -> bool:
        """Whether the base holds the transpose of BA. Experts run either way, by the model and by PEFT's version."""
        if len(target.shape) != 3:
            return "embedding A" in self.layers[wrapper]
        for other in (wrapper, Wrapper(wrapper.module, 0), Wrapper(wrapper.module, 1)):
            found = self._target(self._parameter(other) or "") if other in self.layers else None
            if found and len(found.shape) == 3 and found.shape[1] != found.shape[2]:
                return self._factors(other)[0].shape[1] == found.shape[1]
        if self.settings.version < _A_TAKES_INPUTS:
            raise MxtileError(
                f"{self.settings.config.path}: the experts of {wrapper.module} are square, and an adapter from before "
                f"PEFT 0.19 does not tell which way they run. {MERGE_WITH_PEFT}"
            )
        gate_up, down = (self._target(f"{wrapper.module}.{name}") for name in ("gate_up_proj", "down_proj"))
        return bool(gate_up and down and gate_up.shape[-2:] == (down.shape[-1], 2 * down.shape[-2]))

    def _change(self, wrapper: Wrapper, target: _Target, rank: int, scale: float) -> LowRank:
        (a, b), transposed = self._factors(wrapper), self._is_transposed(wrapper, target)
        experts = target.shape[0] if len(target.shape) == 3 else 1
        if not a.shape[0] == b.shape[1] == rank * experts:
            raise MxtileError(
                f"{a.path}: the tensors for {wrapper.module} have the shapes {list(a.shape)} and {list(b.shape)}, but "
                f"{self.settings.config.path.name} gives it the rank {rank}. Use the config that belongs to them"
            )
        sides = (a.shape[1], b.shape[0]) if transposed else (b.shape[0], a.shape[1])
        if len(target.shape) > 3 or sides != target.shape[-2:]:
            raise MxtileError(
                f"{a.path}: the change to {wrapper.module} has the shape {list(sides)}, but the base model's tensor "
                f"has {list(target.shape)}. {WRONG_BASE}"
            )
        parts = self.layers[wrapper]
        for vector in filter(None, map(parts.get, ("magnitudes", "bias"))):
            if vector.shape != b.shape[:1] or len(target.names) > 1 or experts > 1:
                raise MxtileError(f"{a.path}: tensor {vector.name} does not fit {b.name}. Get an intact copy")
        return LowRank(a, b, scale, experts, transposed, parts.get("magnitudes"))

    def changes(self) -> Iterator[tuple[str, LowRank, StoredTensor | None]]:
        """The shared name of each tensor that changes, its change, and B's bias if it has one."""
        parameters = {wrapper: self._parameter(wrapper) for wrapper in self.layers}
        sized = self.settings.ranks_and_scales([name or wrapper.module for wrapper, name in parameters.items()])
        for wrapper, parameter in parameters.items():
            name, parts = parameter or f"{wrapper.module}.weight", self.layers[wrapper]
            if (target := self._target(name)) is None or (wrapper.depth and not parameter):
                raise MxtileError(
                    f"{next(iter(parts.values())).path} changes {name}, which the base model lacks. {WRONG_BASE}"
                )
            change = self._change(wrapper, target, *sized[parameter or wrapper.module])
            for place, part in enumerate(target.names):
                yield part, replace(change, first_row=place * self.shapes[part][0]), parts.get("bias")
