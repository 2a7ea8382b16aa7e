"""Modules that know nothing of files or text."""
