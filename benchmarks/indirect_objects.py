"""Prompts of the indirect-object task (Wang et al. 2022). The templates are model-written."""

import numpy as np

TEMPLATES = (
    "When {} and {} went to the {place}, {} gave a {thing} to",
    "After {} and {} arrived at the {place}, {} handed a {thing} to",
    "While {} and {} were waiting in the {place}, {} passed a {thing} to",
    "Yesterday {} and {} met outside the {place}, and {} offered a {thing} to",
    "As {} and {} left the {place}, {} decided to give a {thing} to",
)
_NAMES = "Mary John Anna Tom Paul Kate Mark Laura Sarah James Rose Adam Alice Peter Emma David Lisa Eric Susan Brian"
_PLACES, _THINGS = "store park school office garden station house market", "drink ball book ring bone bag key cake"
CORRUPTIONS = {"swap": "subject swapped", "new": "three new names"}


def rows(count: int, templates: int = len(TEMPLATES), corruption: str = "swap") -> list[tuple[str, ...]]:
    """The lists clean, corrupt, target and contrast. The giver comes first in every second prompt."""
    rng, found = np.random.default_rng(0), []
    for row in range(count):
        giver, taker, *others = rng.permutation(_NAMES.split())[:5].tolist()
        words = {"place": rng.choice(_PLACES.split()), "thing": rng.choice(_THINGS.split())}
        pair = (giver, taker) if row % 2 else (taker, giver)
        names = (*pair, giver), (*pair, taker) if corruption == "swap" else others
        found.append((*(TEMPLATES[row % templates].format(*each, **words) for each in names), f" {taker}", f" {giver}"))
    return list(zip(*found, strict=True))
