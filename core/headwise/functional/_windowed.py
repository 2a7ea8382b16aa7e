"""Shifted windows."""


def windowed_attention() -> None:
    raise NotImplementedError
