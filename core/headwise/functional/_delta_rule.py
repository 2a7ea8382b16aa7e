"""The gated delta rule."""


def gated_delta_rule() -> None:
    raise NotImplementedError
