"""One attention function, with no backend."""

import json
import shlex
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import headwise as hw
from headwise_conformance import check_attention
from support import run_command

ROW = "sizes/kernel.attention/{}/float32"
PREFIX = "group.2+queries.9+keys.20+width.8"
check = partial(check_attention, dtypes=["float32"], shrink=False)


def dense(q, k, v, visible, scale=None, bias=0, softcap=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    scores = (softcap * torch.tanh(scores / softcap) if softcap else scores) + bias
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num() @ v


def distances(q, k):
    """From each query, lined up with the last keys, to each key."""
    return torch.arange(k.shape[2]) - torch.arange(k.shape[2] - q.shape[2], k.shape[2])[:, None]


def causal_only(q, k, v, *, causal=False):
    return dense(q, k, v, distances(q, k) <= (0 if causal else torch.inf))


def flash(
    q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None
):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    apart, (left, right) = distances(q, k), (torch.inf if side < 0 else side for side in window_size)
    bias = 0 if alibi_slopes is None else -alibi_slopes[:, None, None] * apart.abs()
    return dense(
        q, k, v, (apart >= -left) & (apart <= (0 if causal else right)), softmax_scale, bias, softcap
    ).transpose(1, 2)


def statuses(report):
    return {result.name: result.status for result in report.results}


def test_torch_s_own_function_passes_with_its_gradients():
    report = check_attention(sdpa, convention="sdpa", quick=True, exclude="calls/")
    assert report.ok, str(report)
    assert report.counts["passed"] > 90
    assert not any("gradients" in note for note in report.notes)


def test_flash_s_layout_and_names():
    report = check(flash, convention="flash", quick=True, pattern="sizes/")
    assert report.ok, str(report)
    for feature in ("window.24", "alibi", "softcap", "ahead", "scale.1.0", "keys.276"):
        assert any(feature in name and status == "passed" for name, status in statuses(report).items()), feature
    assert all(status == "unsupported" for name, status in statuses(report).items() if "pads." in name)


def test_headwise_s_own_function_covers_every_option():
    options = ("softcap.2.0", "sinks.yes", "ahead.3", "window.3+ahead.open", "relative_bias.yes", "dropout.0.1")
    names = [
        f"sizes/kernel.attention_options/{shape}+{each}/float32"
        for each in options
        for shape in (PREFIX, "queries.9+keys.5")
    ]
    names += [ROW.format(f"{PREFIX}+{each}") for each in ("window.3", "pads.right", "mask.each", "bias.hiding")]
    report = check(hw.functional.attention, device="reference", pattern=names)
    assert report.counts["passed"] == len(names), str(report)
    assert report.notes == [
        f"{len(names)} passed: gradients were not checked: this array library has no automatic differentiation"
    ]


def test_an_option_that_it_lacks_is_unsupported_and_the_row_runs_without_it():
    report = check(causal_only, pattern=ROW.format(f"{PREFIX}+window.3+scale.1.0"))
    assert statuses(report) == {ROW.format(f"{PREFIX}+window.3+scale.1.0"): "unsupported", ROW.format(PREFIX): "passed"}
    assert report.notes == ["1 unsupported: causal_only has no parameter window"]


def test_causal_alignment_is_a_convention_and_each_is_held_to_its_own():
    def top_left(q, k, v, is_causal=False, enable_gqa=False):
        return sdpa(q, k, v, is_causal=is_causal, enable_gqa=enable_gqa)

    def bottom_right(q, k, v, is_causal=False, enable_gqa=False):
        return causal_only(q, k, v, causal=is_causal)

    names = [ROW.format(PREFIX), ROW.format(f"{PREFIX}+causal.no+mask.top_left")]
    assert [statuses(check(top_left, convention="sdpa", pattern=names))[n] for n in names] == ["unsupported", "passed"]
    assert statuses(check(bottom_right, convention="sdpa", pattern=names))[names[1]] == "failed"
    assert not check(lambda q, k, v, causal=False: top_left(q, k, v, causal, True), pattern=names[0]).ok


@pytest.mark.parametrize(("hidden", "ok", "words"), [(-1e30, True, "a convention"), (-torch.inf, False, "gives NaN")])
def test_a_query_that_sees_no_key(hidden, ok, words):
    def attend(q, k, v, causal=False):
        return (q @ k.mT / 2).masked_fill(causal & (distances(q, k) > 0), hidden).softmax(-1) @ v

    report = check(attend, pattern=ROW.format("queries.9+keys.5"))
    assert report.ok == ok
    assert words in str(report)


def test_a_wrong_gradient_fails_and_a_missing_one_is_said():
    name = ROW.format(PREFIX)
    (failure,) = check(
        lambda q, k, v, causal=False: causal_only(q, k.detach(), v, causal=causal), pattern=name
    ).failures
    assert failure.message.startswith("gradient of k")
    report = check(torch.no_grad()(causal_only), pattern=[name, "gradient/kernel.attention.causal.5/float32"])
    assert [result.status for result in report.results] == ["passed", "unsupported"]
    assert "gradients were not checked: the output does not require grad" in str(report)


def test_a_failure_shrinks_and_an_error_names_the_function_s_own_line():
    def attend(q, k, v, causal=False):
        return causal_only(q, k, v, causal=causal) + q.reshape(-1 if q.shape[3] < 7 else 1).sum() * 0

    (failure,) = check(attend, pattern=ROW.format(PREFIX), shrink=True).failures
    assert failure.smallest == ROW.format("width.7")
    assert failure.message.startswith("RuntimeError in attend (test_check_attention.py:")


def test_a_function_may_decline_a_call_but_not_every_call():
    def attend(q, k, v, causal=False):
        if q.shape[3] != 64:
            raise NotImplementedError("only width 64")
        return causal_only(q, k, v, causal=causal)

    report = check(attend, pattern=[ROW.format("width.64"), ROW.format("plain")])
    assert (report.ok, report.notes) == (True, ["1 unsupported: attend declines: only width 64"])
    with pytest.raises(hw.ConfigError, match="none of the selected cases could run: attend declines"):
        check(attend, pattern=ROW.format("plain"))


def test_writing_to_an_input_and_returning_a_pair_both_fail():
    def scaling(q, k, v, causal=False):
        return causal_only(q.mul_(2), k / 2, v, causal=causal)

    assert not check(scaling, pattern=ROW.format("plain")).ok
    assert "must return one array" in str(check(lambda q, k, v, causal=False: (q, k), pattern=ROW.format("plain")))


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (None, {}, "must be a function"),
        (lambda q, k: q, {}, "first three arguments"),
        (lambda q, k, v, causal: q, {}, "causal needs a default"),
        (lambda q, k, v, is_causal=False, scale=None: q, {}, "the convention 'sdpa' has"),
        (causal_only, {"convention": "jax"}, "convention must be"),
        (causal_only, {"dtypes": ["int8"]}, "a dtype on torch"),
        (causal_only, {"pattern": "kernel.norm"}, "no case matches"),
    ],
)
def test_bad_input(fn, options, message):
    with pytest.raises(hw.ConfigError, match=message):
        check(fn, **options)


def test_the_command_finds_a_module_in_its_folder_times_it_and_gives_a_rerun(tmp_path, monkeypatch):
    (tmp_path / "my_attention.py").write_text(
        "import numpy as np\n"
        "def attend(q, k, v, scale=None):\n"
        "    powers = np.exp(q @ k.mT / 2)\n"
        "    return powers @ v / powers.sum(-1, keepdims=True)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", list(sys.path))
    good, bad = ROW.format("causal.no"), ROW.format("width.64+causal.no")
    arguments = ["reference", "--function", "my_attention:attend", "-k", good, "-k", bad, "--json", "--time"]
    result = run_command("conformance", *arguments)
    found = json.loads(result.stdout)
    assert (result.exit_code, [each["status"] for each in found["results"]]) == (1, ["passed", "failed"])
    (timing,) = found["timings"]
    assert (timing["name"], timing["pass_name"], found["timed_against"]) == (good, "forward", "reference")
    assert np.min([timing["seconds"], timing["other_seconds"]]) > 0
    assert run_command(*shlex.split(found["results"][1]["rerun"])[1:], "-j", 0).exit_code == 1
    missing = run_command("conformance", "reference", "--function", "my_attention:other", "-j", 0)
    assert (missing.exit_code, "cannot import 'my_attention:other'" in missing.stderr) == (2, True)


def test_the_quick_run_moves_to_the_dtype_that_a_kernel_has():
    def in_float32(q, k, v, *, causal=False):
        return causal_only(q.float(), k.float(), v.float(), causal=causal).to(q.dtype)

    report = check(in_float32, dtypes=["bfloat16"], quick=True, pattern="values/", max_size=200)
    assert report.ok, str(report)
    assert report.counts["passed"] >= 10
