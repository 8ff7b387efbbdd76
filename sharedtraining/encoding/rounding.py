"""Rounds every entry of an array to a float of six bits: a sign, four bits of exponent and one of mantissa.

Each entry keeps its own size to within a few tenths, however large its neighbours are. That matters under Adam, which
divides each gradient by its own running size. Rounding goes up or down at random, so it is right on average, and adds
about 2% to an entry's square. Exponents count down from the largest in a block of 64 entries, over a range of 2^15.
A block of zeros, such as an unused row of an embedding, takes one byte.
"""

import msgspec
import numpy as np

from sharedtraining.jit import kernel

BLOCK = 64
_BLOCK_BYTES = 48
_LEAST_EXPONENT = 17  # Below this, the smallest level would not be a normal float32.


class Rounded(msgspec.Struct, array_like=True):
    """For each block its top exponent, or 0 if it is all zeros; and the packed codes of the other blocks."""

    size: int
    exponents: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, seed: int, errors: np.ndarray | None = None) -> "Rounded":
        """Raises FloatingPointError for NaN or infinity.

        `errors`, flat float32 of whole blocks, are the last rounding's. They are added first, and replaced by the new.
        """
        flat = np.ascontiguousarray(values, np.float32).ravel()
        padded = np.append(flat, np.zeros(-len(flat) % BLOCK, np.float32)) if len(flat) % BLOCK else flat
        if errors is not None:
            padded = _with_errors(padded.reshape(-1, BLOCK), errors.reshape(-1, BLOCK)).ravel()
        exponents = np.empty(len(padded) // BLOCK, np.uint8)
        codes = np.empty((len(exponents), _BLOCK_BYTES), np.uint8)
        if (blocks := _round(padded.reshape(-1, BLOCK), seed & 0x7FFFFFFF, exponents, codes)) < 0:
            raise FloatingPointError("the update holds NaN or infinity")
        rounded = cls(len(flat), exponents, codes[:blocks])
        if errors is not None:
            rounded.write_to(errors, -1.0, adds=True)
        return rounded

    def values(self) -> np.ndarray:
        out = np.empty(len(self.exponents) * BLOCK, np.float32)
        self.write_to(out)
        return out[: self.size]

    def write_to(self, out: np.ndarray, factor: float = 1.0, adds: bool = False) -> None:
        """`out = factor * self`, or with `adds`, `out += factor * self`. `out` is flat float32, of whole blocks."""
        if not _expand(self.exponents, self.codes, np.float32(factor), adds, out.reshape(-1, BLOCK)):
            raise ValueError("a rounded array does not fit its place")


@kernel
def _with_errors(values: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Adds the values to the errors, and returns those sums. A block of zeros stays one, and its errors wait."""
    sums = np.empty_like(values)
    for block in range(len(values)):
        used = np.int32(0)
        for i in range(BLOCK):
            used |= np.int32(values[block, i] != 0)
        for i in range(BLOCK):
            errors[block, i] += values[block, i]
            sums[block, i] = errors[block, i] * np.float32(used)
    return sums


@kernel
def _round(values: np.ndarray, seed: int, exponents: np.ndarray, codes: np.ndarray) -> int:
    """Returns the blocks that are not zero, or -1 for a value that is not finite.

    A float's bits grow with its size, evenly within each power of two. So adding 22 random bits and dropping the lowest
    22 rounds it without bias. Each step is cut back to int32, which lets the loops use the widest vectors.
    """
    code, unit, found = np.empty(BLOCK, np.uint8), np.empty(1, np.int32), 0
    noise, bits, unit_value = np.empty(BLOCK, np.int32), values.view(np.int32), unit.view(np.float32)
    for i in range(BLOCK):
        noise[i] = (i * 0x278DDE + (i * i * (seed | 1) * 0x9E3779B1 >> 9)) & 0x3FFFFF
    state = np.uint64(seed) * np.uint64(0x9E3779B97F4A7C15)
    for block in range(len(bits)):
        most = np.int32(0)
        for i in range(BLOCK):
            most = max(most, np.int32(bits[block, i] & 0x7FFFFFFF))
        top = (most >> 23) + 1
        if top >= 255:
            return -1
        exponents[block] = top if top >= _LEAST_EXPONENT else 0
        if top < _LEAST_EXPONENT:
            continue
        state = state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        shift, zero = np.int32(state >> np.uint64(42)), np.int32(2 * top - 31)
        unit[0] = (zero + 1) << 22
        least, step = unit[0], unit_value[0] * np.float32(2.0**-22)
        for i in range(BLOCK):
            size, draw = np.int32(bits[block, i] & 0x7FFFFFFF), np.int32(np.int32(noise[i] + shift) & 0x3FFFFF)
            level = np.int32(np.int32(np.int32(size + draw) >> 22) - zero)
            tiny = np.int32(abs(values[block, i]) > np.float32(draw) * step)
            code[i] = (tiny if size < least else level) | np.int32(np.int32(bits[block, i] >> 26) & 32)
        for i in range(16):  # The last 16 codes fill the top two bits of the first 48.
            last = code[48 + i]
            codes[found, i] = code[i] | last << 6
            codes[found, 16 + i] = code[16 + i] | last >> 2 << 6
            codes[found, 32 + i] = code[32 + i] | last >> 4 << 6
        found += 1
    return found


@kernel
def _expand(exponents: np.ndarray, codes: np.ndarray, factor: np.float32, adds: bool, out: np.ndarray) -> bool:
    """Returns whether the arrays fit each other."""
    if len(exponents) != len(out) or codes.shape[1] != _BLOCK_BYTES:
        return False
    code, bits, found = np.empty(BLOCK, np.uint8), np.empty(BLOCK, np.int32), 0
    values = bits.view(np.float32)
    for block in range(len(exponents)):
        target = out[block]
        if not exponents[block]:
            for i in range(0 if adds else BLOCK):
                target[i] = 0
            continue
        if found == len(codes):
            return False
        own, zero = codes[found], np.int32(2 * exponents[block] - 31)
        for i in range(_BLOCK_BYTES):
            code[i] = own[i] & 63
        for i in range(16):
            code[48 + i] = own[i] >> 6 | own[16 + i] >> 6 << 2 | own[32 + i] >> 6 << 4
        for i in range(BLOCK):
            level, sign = np.int32(code[i] & 31), np.int32(np.int32(code[i] & 32) << 26)
            bits[i] = np.int32(np.int32(level + zero) << 22) | sign if level else np.int32(0)
        if adds:
            for i in range(BLOCK):
                target[i] += factor * values[i]
        else:
            for i in range(BLOCK):
                target[i] = factor * values[i]
        found += 1
    return found == len(codes)
