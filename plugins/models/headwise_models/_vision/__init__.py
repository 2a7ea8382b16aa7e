"""From an image to patches."""
