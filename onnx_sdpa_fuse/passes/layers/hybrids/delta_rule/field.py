"""Exact arithmetic on arrays of integers, modulo a prime."""

import itertools
from dataclasses import dataclass

import numpy as np

from onnx_sdpa_fuse.graph.tensors import Array

# A product of two elements fits into 64 bits.
PRIMES = (2_147_483_629, 2_147_483_587, 2_147_483_579)
_HALF_A_WORD = 2**16
MOST_TERMS = _HALF_A_WORD  # Of a sum of products.


@dataclass(frozen=True)
class Field:
    prime: int

    def reduced(self, integers: Array) -> Array:
        return np.asarray(integers % self.prime)

    def product(self, first: Array, second: Array) -> Array:
        return self.reduced(first * second)

    def inverse(self, array: Array) -> Array:
        """By Fermat's little theorem. No element may be zero."""
        result = np.ones_like(array)
        for bit in f"{self.prime - 2:b}":
            result = self.product(result, result)
            result = self.product(result, array) if bit == "1" else result
        return result

    def running_product(self, array: Array, axis: int) -> Array:
        products = itertools.accumulate(np.moveaxis(array, axis, 0), self.product)
        return np.stack(list(products), axis)

    def contraction(self, equation: str, first: Array, second: Array) -> Array:
        """As `np.einsum`. Half of each word at a time keeps the sums within 64 bits."""
        high, low = (np.einsum(equation, first, half) for half in divmod(second, _HALF_A_WORD))
        return self.reduced(self.reduced(high) * _HALF_A_WORD + self.reduced(low))
