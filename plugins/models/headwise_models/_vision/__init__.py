"""From a picture to patches."""
