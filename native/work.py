"""The least that an op has to read and to multiply."""

import operator
from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """Bytes to read from weights, the KV cache and states, and products to make. Activations count for nothing."""

    bytes: float = 0
    integer_products: float = 0
    float_products: float = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, vars(self).values(), vars(other).values()))

    def __mul__(self, times: float) -> "Work":
        return Work(self.bytes * times, self.integer_products * times, self.float_products * times)

    @property
    def products(self) -> float:
        return self.integer_products + self.float_products
