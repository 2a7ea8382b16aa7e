"""The same cases in an author's own pytest run."""

import subprocess
import sys

CONFTEST = """
import headwise as hw
from headwise.backend import ReferenceBackend
from headwise.plugins import BackendInfo, hookimpl

class Mine(ReferenceBackend):
    name = "mine"
    expected_failures = {"forward/linear/float64": "a known slip", "forward/softmax/float32": "long since mended"}

    def linear(self, x, weight, bias):
        return super().linear(x, weight, None)

class Plugin:
    @hookimpl
    def headwise_backends(self):
        return [BackendInfo(name="mine", create=lambda _: Mine(), contract=1)]

hw.register_plugin(Plugin())
"""


def run_pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_each_status_has_its_pytest_outcome(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    selection = "forward/linear/float or forward/softmax/float32 or forward/softmax/float64"
    done = run_pytest(tmp_path, "--pyargs", "headwise_conformance", "--headwise-device", "mine", "-k", selection)
    assert done.returncode == 1
    assert "2 failed, 1 passed, 1 skipped, " in done.stdout
    assert "1 xfailed" in done.stdout
    assert "rerun: headwise conformance mine -k forward/linear/float32" in done.stdout
    assert "it passes, but is declared an expected failure (long since mended)" in done.stdout


def test_the_device_defaults_to_the_environment_and_must_be_available(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADWISE_DEVICE", "nowhere")
    done = run_pytest(tmp_path, "--pyargs", "headwise_conformance")
    assert done.returncode == 2
    assert "'nowhere' (from HEADWISE_DEVICE) cannot be used" in done.stdout


def test_an_unrelated_project_gets_no_tests_and_no_imports(tmp_path, monkeypatch):
    monkeypatch.setenv("HEADWISE_DEVICE", "nowhere")
    (tmp_path / "test_other.py").write_text(
        "import sys\n"
        "def test_other():\n"
        "    assert 'headwise_conformance._pytest_plugin' in sys.modules\n"
        "    assert 'headwise' not in sys.modules\n"
    )
    done = run_pytest(tmp_path)
    assert (done.returncode, done.stdout.splitlines()[-1].split(" in ")[0]) == (0, "1 passed")
