"""Kernels that turn sorted entries into bits and back.

Each segment stores the gaps between its positions, in a Rice code of its own `width`: first
a fixed field for each entry (its sign, then the low `width` bits of its gap), then the gaps' high parts in unary.

- A width above zero is the **sparse format**, about 8.5 bits an entry at a density of 1.5%.
- Width zero is the **bitmap format**: the fields are the signs alone, and the unary part has one bit for each weight,
  set where there is an entry.
"""

import numpy as np

from sharedtraining.encoding.intrinsics import trailing_zeros
from sharedtraining.jit import kernel

BITMAP = 0
MAX_WIDTH = 30
_ONE = np.uint64(1)
_WORD_SHIFT = np.uint64(6)
_IN_WORD = np.uint64(63)


@kernel
def choose_widths(
    entries: np.ndarray,
    counts: np.ndarray,
    bounds: np.ndarray,
    gaps: np.ndarray,
    widths: np.ndarray,
) -> int:
    """Write each entry's gap, and give each segment the smaller of the two formats; return the bits of all segments."""
    start, bits = 0, 0
    for segment in range(len(counts)):
        count = counts[segment] + 0  # Widens to int64.
        widths[segment] = BITMAP
        if count == 0:
            continue
        own, spaces = entries[start : start + count], gaps[start : start + count]
        origin = np.uint64(bounds[segment])
        span = np.int64((np.uint64(own[count - 1]) >> _ONE) - origin) + 1
        width = 1
        while count << (width + 2) <= span:  # The best width is within one of log2 of the mean gap.
            width += 1
        for i in range(count):
            spaces[i] = (np.uint64(own[i]) >> _ONE) - origin
        narrow, wide, expected = 0, 0, 0
        for i in range(count):
            gap, expected = spaces[i] - expected, spaces[i] + 1
            spaces[i] = gap
            narrow += gap >> width
            wide += gap >> (width + 1)
        if wide + count < narrow:
            width, narrow = width + 1, wide
        sparse, bitmap = count * (width + 2) + narrow, count + span
        if sparse < bitmap:
            widths[segment] = width
        bits += min(sparse, bitmap)
        start += count
    return bits


@kernel
def pack(entries: np.ndarray, counts: np.ndarray, gaps: np.ndarray, widths: np.ndarray, words: np.ndarray) -> None:
    """Write the entries into zeroed `words`, which has one word to spare."""
    start, unary = 0, np.uint64(0)
    for segment in range(len(counts)):
        width = np.uint64(widths[segment])
        field, unary = unary, unary + np.uint64(counts[segment]) * (width + _ONE)
        for i in range(start, start + counts[segment]):
            entry, gap = np.uint64(entries[np.uint64(i)]), np.uint64(gaps[np.uint64(i)])
            value = (gap & ((_ONE << width) - _ONE)) << _ONE | entry & _ONE
            words[field >> _WORD_SHIFT] |= value << (field & _IN_WORD)
            words[(field >> _WORD_SHIFT) + _ONE] |= value >> _ONE >> (~field & _IN_WORD)
            field += width + _ONE
            unary += gap >> width
            words[unary >> _WORD_SHIFT] |= _ONE << (unary & _IN_WORD)
            unary += _ONE
        start += counts[segment]


@kernel
def unpack(
    words: np.ndarray,
    counts: np.ndarray,
    bounds: np.ndarray,
    widths: np.ndarray,
    entries: np.ndarray,
) -> int:
    """Read the entries back and return the bits used, or -1 if the words run out or an entry leaves its segment.

    The last of `words` is spare. The caller has checked the widths, and made room for every count.
    """
    usable = np.uint64(len(words) - 1)
    start, unary = 0, np.uint64(0)
    for segment in range(len(counts)):
        if counts[segment] == 0:
            continue
        width = np.uint64(widths[segment])
        field, unary = unary, unary + np.uint64(counts[segment]) * (width + _ONE)
        index = unary >> _WORD_SHIFT
        if index >= usable:
            return -1
        word = words[index] >> (unary & _IN_WORD) << (unary & _IN_WORD)
        expected, origin = np.uint64(0), np.uint64(bounds[segment])
        stop = np.uint64(bounds[segment + 1] - bounds[segment])
        for i in range(start, start + counts[segment]):
            while not word:
                index += _ONE
                if index >= usable:
                    return -1
                word = words[index]
            mark = (index << _WORD_SHIFT) + trailing_zeros(word)
            word &= word - _ONE
            value = words[field >> _WORD_SHIFT] >> (field & _IN_WORD)
            value |= words[(field >> _WORD_SHIFT) + _ONE] << _ONE << (~field & _IN_WORD)
            field += width + _ONE
            at = expected + ((mark - unary) << width | value >> _ONE & ((_ONE << width) - _ONE))
            if at >= stop:
                return -1
            entries[np.uint64(i)] = (origin + at) << _ONE | value & _ONE
            expected, unary = at + _ONE, mark + _ONE
        start += counts[segment]
    return np.int64(unary)  # type: ignore[return-value]
