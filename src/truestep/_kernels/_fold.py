"""What the kernels can compute in one read of a tensor."""

from enum import IntEnum


class Fold(IntEnum):
    """A reduction of each tensor to two float64 numbers. The second is 0 unless zeros are counted."""

    SQUARES = 0
    SQUARES_AND_ZEROS = 1
    MAGNITUDES = 2
    LARGEST = 3
