"""deepseek."""

from headwise_models._checkpoint import Family

FAMILIES: list[Family] = []
