"""Running estimates for speculation: the time of a forward pass, and the acceptance rate of draft tokens."""

import bisect


class PassTimes:
    """Fits seconds = `alone` + `each` x draft tokens, by least squares that favour the latest passes."""

    MEMORY = 0.97
    USUAL_SHARE = 0.2
    """The prior for `each` / `alone`, until passes of different sizes tell otherwise."""
    PRIOR_WEIGHT = 0.3
    OUTLIER = 2.0
    """A pass counts as at most this many times the expected time, since the OS may have preempted a thread."""

    def __init__(self) -> None:
        self.alone = self.each = 0.0
        self._sums = [0.0] * 5

    def add(self, drafted: int, seconds: float) -> None:
        if self.alone:
            seconds = min(seconds, self.OUTLIER * (self.alone + self.each * drafted))
        terms = 1, drafted, drafted**2, seconds, drafted * seconds
        self._sums = [self.MEMORY * total + term for total, term in zip(self._sums, terms, strict=True)]
        count, sizes, squares, times, products = self._sums
        count, sizes = count + self.PRIOR_WEIGHT * self.USUAL_SHARE**2, sizes - self.PRIOR_WEIGHT * self.USUAL_SHARE
        squares += self.PRIOR_WEIGHT
        each = (count * products - sizes * times) / (count * squares - sizes**2)
        self.each = min(max(each, 0), times / (self._sums[0] + self._sums[1]))  # At worst, one pass per token.
        self.alone = (times - self.each * self._sums[1]) / self._sums[0]


class HitRates:
    """For each band of a drafter's confidence, how common it is and its acceptance rate."""

    BOUNDS = (0.2, 0.4, 0.6, 0.8, 0.9, 0.96)
    PRIOR_RATES = (0.1, 0.3, 0.5, 0.7, 0.8, 0.85, 0.85)
    PRIOR_COUNT = 2.0
    """How many observed outcomes the prior rates count for."""
    MEMORY = 0.96

    def __init__(self) -> None:
        bands = len(self.PRIOR_RATES)
        self._hits, self._tries, self._shares = [0.0] * bands, [0.0] * bands, [1 / bands] * bands
        self._outcomes = 0

    def add(self, confidence: float, is_right: bool) -> None:
        band = bisect.bisect(self.BOUNDS, confidence)
        self._hits[band] = self.MEMORY * self._hits[band] + is_right
        self._tries[band] = self.MEMORY * self._tries[band] + 1
        self._outcomes += 1
        step = max(1 - self.MEMORY, 1 / (self._outcomes + self.PRIOR_COUNT))
        self._shares = [share + step * ((index == band) - share) for index, share in enumerate(self._shares)]

    def _rate(self, band: int) -> float:
        return (self._hits[band] + self.PRIOR_COUNT * self.PRIOR_RATES[band]) / (self._tries[band] + self.PRIOR_COUNT)

    def chance(self, confidence: float) -> float:
        return self._rate(bisect.bisect(self.BOUNDS, confidence))

    def expected_gain(self, benefit: float, cost: float) -> float:
        """Expected gain from drafting one more token: acceptance rate x benefit - verification cost, at least zero."""
        return sum(share * max(0, self._rate(band) * benefit - cost) for band, share in enumerate(self._shares))
