"""Explanations for the eye: what every view shows, the page, and the figure."""
