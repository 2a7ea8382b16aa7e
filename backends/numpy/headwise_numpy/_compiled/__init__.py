"""Float32 loops that Numba compiles once, and keeps on disk.

Importing them takes most of a second, so they serve only large work. The choice rests on a call's shapes alone, and so
one call always gives one answer.
"""

MOST_LANES = 32  # a multiple of every processor's vector
