"""Whether explanations are faithful: deletion curves for several methods, with confidence intervals."""
