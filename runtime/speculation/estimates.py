"""What speculation learns as it goes: the time that a pass takes, and how often guesses are right."""

import bisect


class PassTimes:
    """seconds = `alone` + `each` x guesses, by least squares that favour the latest passes."""

    MEMORY = 0.97
    USUAL_SHARE = 0.2
    """`each` over `alone`, until passes of different sizes tell otherwise."""
    PULL = 0.3
    OUTLIER = 2.0
    """A pass counts as at most this many times the expected: the system may have put a thread aside."""

    def __init__(self) -> None:
        self.alone = self.each = 0.0
        self._sums = [0.0] * 5

    def add(self, guesses: int, seconds: float) -> None:
        if self.alone:
            seconds = min(seconds, self.OUTLIER * (self.alone + self.each * guesses))
        terms = 1, guesses, guesses**2, seconds, guesses * seconds
        self._sums = [self.MEMORY * total + term for total, term in zip(self._sums, terms, strict=True)]
        count, sizes, squares, times, products = self._sums
        count, sizes = count + self.PULL * self.USUAL_SHARE**2, sizes - self.PULL * self.USUAL_SHARE
        squares += self.PULL
        each = (count * products - sizes * times) / (count * squares - sizes**2)
        self.each = min(max(each, 0), times / (self._sums[0] + self._sums[1]))  # At worst each costs a pass.
        self.alone = (times - self.each * self._sums[1]) / self._sums[0]


class HitRates:
    """For each band of a drafter's confidence, how common it is and how often it is right."""

    BOUNDS = (0.2, 0.4, 0.6, 0.8, 0.9, 0.96)
    FIRST_RATES = (0.1, 0.3, 0.5, 0.7, 0.8, 0.85, 0.85)
    FAITH = 2.0
    """How many outcomes those count for."""
    MEMORY = 0.96

    def __init__(self) -> None:
        bands = len(self.FIRST_RATES)
        self._hits, self._tries, self._shares = [0.0] * bands, [0.0] * bands, [1 / bands] * bands
        self._outcomes = 0

    def add(self, confidence: float, is_right: bool) -> None:
        band = bisect.bisect(self.BOUNDS, confidence)
        self._hits[band] = self.MEMORY * self._hits[band] + is_right
        self._tries[band] = self.MEMORY * self._tries[band] + 1
        self._outcomes += 1
        step = max(1 - self.MEMORY, 1 / (self._outcomes + self.FAITH))
        self._shares = [share + step * ((index == band) - share) for index, share in enumerate(self._shares)]

    def _rate(self, band: int) -> float:
        return (self._hits[band] + self.FAITH * self.FIRST_RATES[band]) / (self._tries[band] + self.FAITH)

    def chance(self, confidence: float) -> float:
        return self._rate(bisect.bisect(self.BOUNDS, confidence))

    def expected_gain(self, prize: float, price: float) -> float:
        """Of a guess not yet made, which is checked at `price` only if its chance of `prize` is worth that."""
        return sum(share * max(0, self._rate(band) * prize - price) for band, share in enumerate(self._shares))
