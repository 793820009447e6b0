"""A set of positions in a journal, stored as a bitmap.

A join of 10,000 children is checked each time that one of them ends. With bitmaps that is one
operation on a kilobyte, and reads none of the other children.
"""

from collections.abc import Collection, Iterator

from msgspec import Struct


class Positions(Struct, array_like=True, frozen=True, gc=False):
    lowest: int = 0
    bitmap: bytes = b""  # Little-endian, and its first bit stands for `lowest`.

    @staticmethod
    def of(positions: Collection[int]) -> "Positions":
        if not positions:
            return Positions()
        lowest = min(positions)
        bitmap = bytearray((max(positions) - lowest) // 8 + 1)
        for position in positions:
            bitmap[(position - lowest) // 8] |= 1 << (position - lowest) % 8
        return Positions(lowest, bytes(bitmap))

    def __bool__(self) -> bool:
        return bool(self.bitmap)

    def __len__(self) -> int:
        return self._bits.bit_count()

    def __iter__(self) -> Iterator[int]:
        for index, byte in enumerate(self.bitmap):
            if byte:
                yield from (self.lowest + 8 * index + bit for bit in range(8) if byte >> bit & 1)

    def __or__(self, other: "Positions") -> "Positions":
        if not (self and other):
            return self or other
        base = min(self.lowest, other.lowest)
        return _from_bits(
            base, self._bits << self.lowest - base | other._bits << other.lowest - base
        )

    def __and__(self, other: "Positions") -> "Positions":
        return _from_bits(self.lowest, self._bits & self._aligned(other))

    def __sub__(self, other: "Positions") -> "Positions":
        return _from_bits(self.lowest, self._bits & ~self._aligned(other))

    def below(self, end: int) -> "Positions":
        width = min(max(end - self.lowest, 0), 8 * len(self.bitmap))
        return _from_bits(self.lowest, self._bits & (1 << width) - 1)

    @property
    def _bits(self) -> int:
        return int.from_bytes(self.bitmap, "little")

    def _aligned(self, other: "Positions") -> int:
        """The other's bits, counted from this set's lowest position."""
        ahead = other.lowest - self.lowest
        if ahead >= 8 * len(self.bitmap):  # Shifting that far could take any amount of memory.
            return 0
        return other._bits << ahead if ahead >= 0 else other._bits >> -ahead


def _from_bits(base: int, bits: int) -> Positions:
    if not bits:
        return Positions()
    unused = (bits & -bits).bit_length() - 1
    bits >>= unused
    return Positions(base + unused, bits.to_bytes((bits.bit_length() + 7) // 8, "little"))
