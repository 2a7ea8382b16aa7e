"""Whether explanations are faithful: deletion curves and known evidence, for several methods, with intervals."""
