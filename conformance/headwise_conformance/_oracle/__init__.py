"""The formulas as scalar loops on nested lists.

It imports only the standard library and shares no code with headwise, so agreement with it means something.
"""
