"""Relevance for any torch function, in gradient form.

    recording       the public interface: one forward pass, and reverse passes over it
    mode            sees each torch call, and hands it to its rule
    liveness        which tensors depend on an input
    lineage         how a value was computed, as far as the rules need to know
    function_calls  calls that torch does not dispatch: an `autograd.Function`, or a Python function with a rule
    operation       one torch call, as a rule sees it
    table           the rule of each operation, by name
    rules, layers   the rules
    user_rules      `register_rule`
    delta_rule      the gated delta rule, as a whole
    nodes           the autograd nodes that the rules are made of

The rules shape autograd's graph while the forward pass runs: a held value is detached, and a changed slope is a node of
ours. So a reverse pass is torch's own, and nothing is saved for a weight's gradient.
"""
