"""`headwise conformance`: verdicts, exit statuses and reports."""

import json
import shlex
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

import headwise as hw
import headwise_conformance as conformance
from headwise.backend import ReferenceBackend
from headwise_conformance._reports import as_json
from support import ROOT, run_command

LINEAR = "forward/linear/oracle"


class Skewed(ReferenceBackend):
    name = "trial"

    def linear(self, x, weight, bias):
        y = super().linear(x, weight, bias)
        y[(1,) * y.ndim] += 0.5
        return y


class Raising(ReferenceBackend):
    name = "trial"

    def linear(self, x, weight, bias):
        print("a stray print")
        raise NotImplementedError("no <linear> \x1b[2J here\x00")


def report(*arguments):
    result = run_command("conformance", *arguments, "--json", "--jobs", 0)
    return result.exit_code, json.loads(result.stdout, parse_constant=pytest.fail)


def test_a_right_backend_passes_and_lacking_dtypes_are_counted_apart(device):
    status, found = report(device, "-k", "forward/kernel.attention.full.5")
    declared = len(hw.get_backend(device).dtypes)
    assert (status, found["ok"], found["format_version"]) == (0, True, 1)
    assert found["counts"] == {"passed": declared, "failed": 0, "unsupported": 4 - declared, "expected": 0, "stale": 0}


def test_the_device_defaults_to_the_environment():
    result = run_command("conformance", "-k", LINEAR, env={"HEADWISE_DEVICE": " Reference "})
    assert "OK on reference: 2 passed" in result.stdout


def test_a_failure_shows_its_element_and_a_command_that_reruns_it_alone(install):
    install(Skewed)
    result = run_command("conformance", "trial", "-k", LINEAR)
    assert result.exit_code == 1
    assert f"FAILED {LINEAR}/float32\n  output at [1, 1, 1] is " in result.stdout
    assert "tolerance 2e-05" in result.stdout
    rerun = next(line for line in result.stdout.splitlines() if "rerun:" in line)
    status, found = report(*shlex.split(rerun)[3:])
    (only,) = found["results"]
    assert (status, only["name"], only["index"]) == (1, f"{LINEAR}/float32", [1, 1, 1])
    assert only["message"] in result.stdout
    assert only["error"] > only["tolerance"] == 2e-5


def test_nan_is_named_and_the_json_stays_valid(install):
    install(ReferenceBackend, linear=lambda self, x, weight, bias: x @ weight.T * float("nan"))
    status, found = report("trial", "-k", LINEAR)
    assert (status, found["results"][0]["error"]) == (1, None)
    assert "NaN or infinity on one side only" in found["results"][0]["message"]


def test_a_backend_that_raises_fails_that_case_and_the_run_goes_on(install):
    install(Raising)
    status, found = report("trial", "-k", LINEAR, "-k", "forward/softmax/oracle")
    assert (status, [result["status"] for result in found["results"]]) == (1, ["failed"] * 2 + ["passed"] * 2)
    assert found["results"][0]["message"].startswith("NotImplementedError in linear (test_command.py:")
    plain, verbose = (run_command("conformance", "trial", "-k", LINEAR, *flags).stdout for flags in ((), ("-v",)))
    assert "Traceback" in verbose
    assert "Traceback" not in plain
    assert "\x1b" not in plain + verbose


def test_a_long_list_of_failures_is_cut_and_shows_every_group(install):
    install(Raising)
    text = run_command("conformance", "trial", "-k", "kernel.linear.").stdout
    assert text.count("rerun:") == 20
    assert "more failures are shown by --verbose" in text
    assert "FAILED determinism/" in text


@pytest.mark.parametrize(
    ("kind", "declared", "status", "counts"),
    [
        (Skewed, {LINEAR: "a known slip"}, 0, {"expected": 2}),
        (Raising, {"FORWARD/linear/*/float": "a known slip"}, 0, {"expected": 2}),
        (Skewed, {f"{LINEAR}/float32": "a known slip"}, 1, {"expected": 1, "failed": 1}),
        (ReferenceBackend, {LINEAR: "a known slip"}, 1, {"stale": 2}),
        (ReferenceBackend, {"no/such/case": "a known slip"}, 1, {"stale": 1, "passed": 2}),
        (ReferenceBackend, {"masks/": "outside this selection"}, 0, {"passed": 2}),
    ],
)
def test_expected_failures(install, kind, declared, status, counts):
    install(kind, expected_failures=declared)
    code, found = report("trial", "-k", LINEAR)
    assert (code, {name: count for name, count in found["counts"].items() if count}) == (status, counts)
    assert all("a known slip" in r["message"] for r in found["results"] if r["status"] in ("expected", "stale"))


@pytest.mark.parametrize("declared", [[LINEAR], LINEAR, {LINEAR: ""}, {LINEAR: None}, {" ": "everything"}])
def test_an_expected_failure_needs_a_pattern_and_a_reason(install, declared):
    install(Skewed, expected_failures=declared)
    result = run_command("conformance", "trial", "-k", LINEAR)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "expected_failures must map each pattern to a reason" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "'nowhere' cannot be used"),
        (["reference", "-k", "no such [case"], "no case matches 'no such [case'"),
        (["--list", "-k", "unheard_of"], "no case matches"),
        (["reference", "-k", "1025", "--max-size", "9"], "a size of at most 9"),
        (["--list", "-k", "past_int32", "--quick"], "among those of --quick"),
        (["--list", "-k", LINEAR, "--exclude", "oracle"], "outside 'oracle'"),
        (["--list", "-k", LINEAR, "--until", "forward"], "the whole name of a selected case"),
        (["--list", "--seed", "1", "--quick"], "no other source of cases"),
        (["--list", "--minutes", "nan"], "minutes must be a finite number"),
        (["--list", "--text", "Hello"], "the input of --model"),
        (["--list", "--last-failed", "--failed-in", "any"], "give one of them"),
        (["--list", "--convention", "sdpa"], "go with --function"),
        (["reference", "--time", "nowhere"], "'nowhere' cannot be used"),
        (["reference", "--last-failed"], "no failure of 'reference' is on record"),
        (["reference", "--failed-in", "missing.json"], "cannot read missing.json"),
        (["reference", "-k", "/bfloat16"], "it declares float32, float64"),
        (["reference", "--junit", "missing/folder/report.xml"], "cannot write"),
    ],
)
def test_bad_input_exits_2(arguments, message):
    result = run_command("conformance", *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_a_refused_run_leaves_an_earlier_report(tmp_path):
    (path := tmp_path / "report.xml").write_text("earlier")
    assert run_command("conformance", "nowhere", "--junit", path).exit_code == 2
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


def test_junit(install, tmp_path):
    install(Raising, expected_failures={"forward/linear/float64": "a known slip"})
    path = tmp_path / "report.xml"
    result = run_command("conformance", "trial", "-k", "forward/linear/*float", "-k", "arrays/erf", "--junit", path)
    root = ElementTree.parse(path).getroot()
    assert (result.exit_code, root.get("tests"), root.get("failures"), root.get("skipped")) == (1, "8", "3", "3")
    verdicts = {case.get("name"): [(v.tag, v.get("type")) for v in case] for case in root.iter("testcase")}
    assert verdicts["forward/arrays/erf/float32"] == []
    assert verdicts["forward/linear/float32"] == [("failure", "failed")]
    assert verdicts["forward/linear/float64"] == [("skipped", "expected")]
    assert verdicts["forward/linear/float16"] == [("skipped", "unsupported")]
    assert "no <linear>" in root.find(".//failure").text


def test_a_report_opens_as_it_was_written(install, tmp_path):
    install(ReferenceBackend, linear=lambda self, x, weight, bias: x @ weight.T * float("nan"))
    (path := tmp_path / "report.json").write_text(
        json.dumps(report("trial", "-k", "forward/linear/float")[1]), "utf-16"
    )
    opened, again = conformance.load_report(path), conformance.run("trial", "forward/linear/float")
    assert [replace(r, seconds=0) for r in opened.results] == [replace(r, seconds=0) for r in again.results]
    assert (opened.selection, opened.ok) == (again.selection, False)


def test_a_report_of_the_first_release_opens_whole_and_its_failures_run_again():
    path = ROOT / "tests" / "data" / "conformance_v1.json"
    stored, opened = json.loads(path.read_text()), conformance.load_report(path)
    assert all(stored["counts"].values())
    written = json.loads(json.dumps(as_json(opened, [stored["device"]])))
    assert all(old.items() <= new.items() for old, new in zip(stored.pop("results"), written["results"], strict=True))
    assert stored.items() <= written.items()
    again = run_command("conformance", "reference", "--failed-in", path, "--json", "--jobs", 0)
    *kept, gone = (result.name for result in opened.failures[1:])
    assert (again.exit_code, [r["name"] for r in json.loads(again.stdout)["results"]]) == (0, kept)
    assert f"no longer has 1 of those cases:\n  {gone}\n" in again.stderr


def test_a_report_whose_failed_cases_are_all_gone_is_refused(tmp_path):
    results = [{"name": "forward/gone/float32", "status": "failed"}]
    (path := tmp_path / "report.json").write_text(json.dumps({"format_version": 1, "device": "x", "results": results}))
    result = run_command("conformance", "reference", "--failed-in", path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert "forward/gone/float32" in result.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not the JSON report"),
        ("[]", "not the JSON report"),
        ('{"format_version": 1, "stages": []}', "it has no 'results'"),
        ('{"format_version": 1, "device": "x", "results": [{"name": 1, "status": "passed"}]}', "no name"),
        ('{"format_version": 2}', "format version 2"),
    ],
)
def test_another_file_is_refused(tmp_path, text, message):
    (path := tmp_path / "report.json").write_text(text)
    with pytest.raises(hw.FormatError, match=message):
        conformance.load_report(path)


def test_exitfirst_counts_what_it_left():
    found = conformance.run(Skewed(), [f"{LINEAR}/float32", f"{LINEAR}/float64"], exitfirst=True)
    assert ([result.status for result in found.results], found.not_run) == (["failed"], 1)


def test_last_failed_keeps_a_failure_until_it_has_passed(install):
    def last_failed():
        return run_command("conformance", "trial", "--last-failed", "--list").stdout.split()

    install(Skewed)
    report("trial", "-k", LINEAR, "-k", "forward/softmax/oracle")
    report("trial", "-k", "forward/softmax/oracle")
    assert last_failed() == [f"{LINEAR}/float32", f"{LINEAR}/float64"]
    install(ReferenceBackend)
    assert report("trial", "--last-failed", "-k", "float32")[1]["counts"]["passed"] == 1
    assert last_failed() == [f"{LINEAR}/float64"]


def test_ctrl_c_in_this_process_is_reported_by_the_command_and_raised_by_run(install):
    def interrupt(*_):
        raise KeyboardInterrupt

    install(ReferenceBackend, linear=interrupt)
    status, found = report("trial", "-k", "forward/softmax/float32", "-k", f"{LINEAR}/float32")
    assert (status, found["ok"], found["interrupted"]) == (130, False, [f"{LINEAR}/float32"])
    with pytest.raises(KeyboardInterrupt):
        conformance.run("trial", LINEAR)


def test_list():
    names = run_command("conformance", "--list").stdout.split()
    assert names == [case.name for case in conformance.cases()]
    _, small = report("--list", "--max-size", "3")
    assert {case["size"] for case in small} == {1, 2, 3}


def test_it_runs_from_any_folder_without_pytest_and_starts_without_its_cases(tmp_path):
    script = f"""
import sys
sys.modules["pytest"] = None
from headwise._cli.main import build
command = build()
assert "headwise_conformance._case" not in sys.modules
command(["conformance", "reference", "-k", {LINEAR!r}])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "OK on reference" in done.stdout
