"""Explanations for the eye: what every picture shows, the page, and the figure."""
