"""The suite that every headwise backend passes."""
