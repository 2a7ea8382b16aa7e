"""The gated delta rule in chunks."""

from headwise.backend._in_place import InPlaceBackend


class ChunkedDeltaRule(InPlaceBackend):
    pass
