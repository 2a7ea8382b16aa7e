"""The cases. Every module in this folder is found by itself, and adds its cases when it is imported.

Describe a subject (`_subjects.py`), and hand it to the generic checks (`_checks/`), as `multi_head.py` does:

    layer = Layer("mla.causal", partial(hw.MLA, 12, 5, 3, causal=True), (2, 9, 12))
    function = Function("attention.causal", hw.functional.attention, draw_q_k_v, 65, causal=True)
    kernel = Kernel("rope.long", "rope", "tokens.65+width.64")   # a row of a table, which calls the backend's methods

    against_oracle(subject, forward, relevance)   # scalar loops from `_oracle/`, at a small shape
    against_reference(subject)                    # forward, gradient and relevance, in every dtype
    finite_differences(subject)                   # of every input and parameter
    conserves(subject, "cplrp")
    contract(subject)                             # shapes, strided, unmodified and deterministic
    padding(layer)                                # or pads_hidden(layer), where pads keep their places
    caching(layer, long_splits=[(63, 1, 66)])

Anything else is a function of a `Trial` (`_trial.py`), which has seeded inputs, transfers and verdicts:

    @case("masks/attention/window_counts_the_query", ALL, size=3)
    def _(trial: Trial) -> None:
        q, v = trial.put(np.zeros((1, 1, 3, 1))), trial.put([[[[1.0], [2.0], [4.0]]]])
        out = hw.functional.attention(q, q, v, causal=True, window=2, device=trial.backend)
        trial.close("output", out, [[[[1], [1.5], [3]]]])

A name starts with one of `_case.GROUPS`; the dtype is appended. Reach the backend only through `trial.put`,
`trial.get` and `backend.xp`, with the array API standard and no writes in place, and always pass `device=`.
For each kind of fault that new cases are meant to catch, add a wrong backend to tests/wrong_backends.
"""
