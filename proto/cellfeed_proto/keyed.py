"""Randomness as a pure function of a key.

Saved stream states depend on every constant here: a change is a new state format.
"""

import hashlib
from typing import Any

import numpy as np

from cellfeed_proto.native import Array, at, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 8


def key(*parts: object) -> np.uint64:
    """A 64-bit key from words and whole numbers. Unlike a sum of seeds, different parts give unrelated keys."""
    text = "\0".join(str(part) for part in parts).encode()
    return np.uint64(int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little"))


def digest(*parts: str | bytes | Array) -> str:
    """A short hash of texts and arrays' bytes."""
    state = hashlib.sha256()
    for part in parts:
        data: Any = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        data = np.ascontiguousarray(data).reshape(-1).view(np.uint8) if hasattr(data, "dtype") else data
        view = memoryview(data)
        state.update(view.nbytes.to_bytes(8, "little"))
        state.update(view)
    return state.hexdigest()[:24]


@kernel
def draw(key: np.uint64, counter: int) -> np.uint64:
    """64 random bits: output `counter` of the SplitMix64 generator whose state is `key`."""
    x = np.uint64(key) + (np.uint64(counter) + np.uint64(1)) * _GOLDEN
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@kernel
def uniform(key: np.uint64, counter: int) -> float:
    """A float in [0, 1), with 53 random bits."""
    return float(np.int64(draw(key, counter) >> np.uint64(11))) * 2.0**-53


@kernel
def below(key: np.uint64, counter: int, n: int) -> int:
    """A whole number in [0, n)."""
    return min(int(uniform(key, counter) * n), n - 1)


@kernel
def permute(key: np.uint64, n: int, index: int, inverse: bool) -> int:
    """The image of `index` under a keyed permutation of [0, n), in constant memory.

    A Feistel network permutes the next power of two; stepping on until the result is below n restricts it. Halves
    are added, not XORed, since XOR networks only give even permutations.
    """
    bits = 4
    while (1 << bits) < n:
        bits += 1
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
    while True:
        low, high = index & low_mask, index >> low_bits
        for turn in range(0, _ROUNDS, 2):
            if inverse:
                salt = _ROUNDS - 2 - turn
                high = (high - np.int64(draw(key, low * _ROUNDS + salt + 1))) & high_mask
                low = (low - np.int64(draw(key, high * _ROUNDS + salt))) & low_mask
            else:
                low = (low + np.int64(draw(key, high * _ROUNDS + turn))) & low_mask
                high = (high + np.int64(draw(key, low * _ROUNDS + turn + 1))) & high_mask
        index = (high << low_bits) | low
        if index < n:
            return index


@kernel
def _stir(state: np.uint64, word: np.uint64) -> np.uint64:
    state = (state ^ word) * _GOLDEN
    return (state << np.uint64(29)) | (state >> np.uint64(35))


@kernel
def hash_bytes(key: np.uint64, where: int, size: int) -> np.uint64:
    """A keyed 64-bit hash of `size` bytes at an address. It guards against accidents, not attackers."""
    a, b, c, d = draw(key, size), draw(key, -2), draw(key, -3), draw(key, -4)
    words, octets = at(where, np.uint64), at(where, np.uint8)
    for i in range(size // 32):
        a, b = _stir(a, words[4 * i]), _stir(b, words[4 * i + 1])
        c, d = _stir(c, words[4 * i + 2]), _stir(d, words[4 * i + 3])
    for i in range(size // 32 * 4, size // 8):
        a = draw(a ^ words[i], 0)
    last = np.uint64(0)
    for i in range(size - size % 8, size):
        last = (last << np.uint64(8)) | np.uint64(octets[i])
    return draw(draw(draw(draw(draw(a, 0) ^ b, 0) ^ c, 0) ^ d, 0) ^ last, 0)
