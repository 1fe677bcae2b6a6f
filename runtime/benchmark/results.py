"""The records of a benchmark: its setups, samples, results and comparisons."""

import statistics
from dataclasses import astuple, dataclass, field

from mxtile.native.work import Work
from mxtile.runtime.benchmark.machine import Peaks
from mxtile.runtime.benchmark.ratios import Decision, Ratio, paired_ratio
from mxtile.runtime.benchmark.workloads import Workload
from mxtile.runtime.streaming.figures import StreamFigures

SETTINGS = {"backend": "{}", "threads": "t={}", "batch_size": "b={}", "prefetch": "prefetch={}"}
SETTINGS |= {"step": "step={}", "speculation": "spec={}", "cache_mb": "cache={}", "io_threads": "io={}"}
SETTINGS |= {"overlap": "overlap={}", "drop_cold_experts": "drop={:g}", "activations": "activations={}"}
SETTINGS |= {"cache_type": "kv={}", "gpu_layers": "gpu-layers={}", "cpu_moe": "cpu-moe={}"}
"""The fields of `Setup` that options set, each with its form in a result's label."""


@dataclass(frozen=True)
class Setup:
    """What was measured. None where a fact does not apply, or a peer does not tell."""

    model: str
    backend: str
    threads: int
    """0 for a server that does not tell."""
    target: str | None = None
    layout: str | None = None
    batch_size: int | None = None
    prefetch: int | None = None
    activations: str | None = None
    step: int | None = None
    speculation: str | None = None
    prompt_hash: str | None = None
    cache_mb: int | str | None = None
    cache_bytes: int | None = None
    io_threads: int | None = None
    overlap: bool | None = None
    drop_cold_experts: float | None = None
    cache_type: str | None = None
    kv_cache_bytes: int | None = None
    gpu_layers: int | str | None = None
    cpu_moe: bool | None = None
    placement: str | None = None
    """Where the parts of a model that is split were."""
    converted_from: tuple[str, ...] = ()
    """The file's types that have no kernels. The speed is that of Q8_0 in their place."""
    peer: str | None = None
    """The command, if it is another program."""
    format: str | None = None
    """The format that holds the most weights."""
    shape_hash: str | None = None
    """A hash of the tensors' names and shapes, which is the same for all quantizations of a model."""

    @property
    def is_repeatable(self) -> bool:
        """Whether the same input has to give the same tokens: on our CPU back ends, unless experts are dropped."""
        return self.prefetch is not None and not self.drop_cold_experts


@dataclass(frozen=True)
class Served:
    """What a server's clients saw, besides the total rate."""

    prefill_rate: float
    """All prompts' tokens, over the time until every client had its first token."""
    decode_rate: float
    """The median client's tokens per second after its first."""
    output_rate: float
    """All generated tokens, over the whole time."""
    first_token_seconds: float
    """The median client's wait."""


@dataclass(frozen=True)
class Sample:
    rate: float
    """Tokens per second."""
    page_faults: int
    token_hash: str | None = None
    is_finite: bool = True
    drafted: int = 0
    accepted: int = 0
    streamed: StreamFigures | None = None
    served: Served | None = None


@dataclass(frozen=True)
class OpTime:
    """One kind of op, summed over the layers, for one token."""

    name: str
    seconds: float
    work: Work


@dataclass(eq=False)
class Result:
    setup: Setup
    workload: Workload
    work: Work | None = None
    """The work per token. None if the CPU's peaks do not apply."""
    error: float | None = None
    """How far its outputs are from the exact ones, relative to their size. None if that was not checked."""
    fault: str | None = None
    """Why the result is invalid, if it is."""
    samples: list[Sample] = field(default_factory=list)
    peaks: list[Peaks] = field(default_factory=list)
    """The machine's peaks, measured around each sample."""
    profile: list[OpTime] = field(default_factory=list)

    @property
    def rates(self) -> list[float]:
        return [sample.rate for sample in self.samples]

    @property
    def median(self) -> float:
        return statistics.median(self.rates)

    @property
    def stdev(self) -> float:
        return statistics.stdev(self.rates) if len(self.samples) > 1 else 0.0

    @property
    def streamed(self) -> StreamFigures | None:
        """The expert streaming figures, averaged over the samples."""
        found = [astuple(sample.streamed) for sample in self.samples if sample.streamed]
        return StreamFigures(*map(statistics.fmean, zip(*found, strict=True))) if found else None

    @property
    def served(self) -> Served | None:
        """The medians of the samples."""
        found = [astuple(sample.served) for sample in self.samples if sample.served]
        return Served(*map(statistics.median, zip(*found, strict=True))) if found else None

    def share(self) -> tuple[str, float] | None:
        """The bottleneck's name, and the fraction of its peak reached. For the disk, that is its busy time."""
        if self.work is None or self.fault:
            return None
        least = [
            peaks.least_seconds(self.work) | ({"disk": sample.streamed.reading_seconds} if sample.streamed else {})
            for peaks, sample in zip(self.peaks, self.samples, strict=True)
        ]
        shares = {
            limit: statistics.median(rate * seconds[limit] for rate, seconds in zip(self.rates, least, strict=True))
            for limit in least[0]
        }
        return max(shares.items(), key=lambda item: item[1])


@dataclass(frozen=True)
class Comparison:
    result: Result
    other: Result | None
    """None when the comparison is with the baseline."""
    ratio: Ratio
    gate: Decision | None = None

    @property
    def served(self) -> dict[str, Ratio]:
        """The paired ratio of each figure of two servers."""
        if not (self.other and self.result.served):
            return {}
        ours, theirs = ([vars(sample.served) for sample in result.samples] for result in (self.result, self.other))
        return {name: paired_ratio([s[name] for s in ours], [s[name] for s in theirs]) for name in ours[0]}
