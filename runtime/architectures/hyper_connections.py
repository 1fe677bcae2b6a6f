"""Several residual streams. A learned gate mixes them into each branch's input, and another shares out its result."""

from mxtile.formats import limits
from mxtile.formats.model import ModelFile
from mxtile.formats.settings import Settings
from mxtile.native.operands import Buffer
from mxtile.native.ops import Copy, Inject, MixStreams
from mxtile.runtime.architectures.base import Keys
from mxtile.runtime.architectures.conversion import Conversion
from mxtile.runtime.architectures.decoder import Decoder

STREAMS, RANK = "hyper_connection.count", "hyper_connection.low_rank"
HEAD_MIXER = "output_hc"
"""The connection before the head, which has no result to share out."""


def hyper_keys(config: Settings) -> Keys:
    streams = config.count("hc_count", 4, least=2, limit=limits.HEADS)
    return {STREAMS: streams, RANK: config.count("hc_lowrank", 320, limit=limits.WIDTH)}


def convert_connection(tensors: Conversion, source: str, name: str) -> None:
    streams, rank = (tensors.settings.count(key) for key in (STREAMS, RANK))
    width = streams * tensors.size.width
    tensors.gain(source + ".hc_norm.weight", name + "_norm.weight", width)
    tensors.rename(source + ".input_mix_weight_down.weight", name + "_down.weight", rank, width)
    tensors.rename(source + ".input_mix_weight_up.weight", name + "_up.weight", width, rank)
    if name != HEAD_MIXER:
        tensors.rename(source + ".block_inject_weight.weight", name + "_inject.weight", streams, width)


class HyperDecoder(Decoder):
    """Where a `Decoder` takes the name of a branch's norm, this takes its connection's. `inject` ends the branch."""

    def __init__(self, model: ModelFile, *, interleaved: bool, partial_rope: bool) -> None:
        super().__init__(model, interleaved=interleaved, partial_rope=partial_rope)
        self.streams, width = self.keys.count(STREAMS, least=2, limit=limits.HEADS), self.size.width
        embedded, self.stream = self.stream, Buffer("streams", self.streams * width)
        self.ops += [Copy(self.stream, embedded, at * width) for at in range(self.streams)]
        self._result, self._shares, self._has_result = self.buffer("branch", width), list[Buffer](), False

    def begin_stage(self, norm: str | None) -> Buffer:
        stream = super().begin_stage(None)
        if norm is None:
            return stream
        # Both gates, and the mean over the streams, divide the normed streams by their number.
        normed = self.normalize(f"{norm}_norm", factors=1 / self.streams, groups=self.streams)
        widths = {"_down": self.keys.count(RANK, limit=limits.WIDTH)}
        widths |= {} if norm == HEAD_MIXER else {"_inject": self.streams}
        low, *self._shares = self.project_stacked(normed, norm, {"_down_inject": widths})
        (gate,) = self.project(self.gate(low, low, "sigmoid"), norm, {"_up": stream.width})
        self.ops.append(MixStreams(mixed := self.buffer("mixed streams", self.size.width), normed, gate))
        return mixed

    def next_result(self) -> tuple[Buffer, bool]:
        adds, self._has_result = self._has_result, True
        return self._result, adds

    def inject(self) -> None:
        (shares,), self._has_result = self._shares, False
        self.ops.append(Inject(self.stream, self._result, shares, 2.0))
