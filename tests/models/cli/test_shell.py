"""The command as a shell runs it: in pipes, interrupted, and in other locales."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from headwise_models import LanguageModel
from support import run_command
from tiny_models import save_tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and a POSIX shell")


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shell")
    save_tiny("Llama", folder)
    return [sys.executable, "-m", "headwise", "explain", folder]


def test_a_reader_that_leaves_costs_no_file(command, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*command, "hi", "--html", tmp_path / "page.html"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")
    assert "</html>" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("rest", "message"), [("hi > /dev/full", "No space left"), ("<&-", "there is no prompt")])
def test_a_stream_that_fails_is_one_message(command, rest, message):
    result = subprocess.run(["sh", "-c", f'"$@" {rest}', "sh", *command], capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert message in result.stderr


def test_an_interruption_is_not_a_failed_check(command, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(LanguageModel, "explain", interrupt)
    result = run_command(*command[3:], "hi")
    assert (result.exit_code, result.stdout, result.stderr.strip()) == (130, "", "Interrupted.")


def test_what_the_locale_lacks_is_escaped(command):
    variables = os.environ | {"PYTHONIOENCODING": "latin-1"}
    result = subprocess.run(command, input="é😀\r\n".encode("utf-8-sig"), env=variables, capture_output=True)
    assert result.stdout.startswith(b"\xe9\\U0001f600 -> ")


def interrupted_on_import(module, folder, *arguments):
    """Run Python, which gets a real SIGINT when it first asks for `module`."""
    (folder / "sitecustomize.py").write_text(
        "import signal, sys\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        f"sys.addaudithook(lambda e, a: e == 'import' and a[0] == {module!r} and signal.raise_signal(signal.SIGINT))\n"
    )
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    return subprocess.run([sys.executable, *arguments], env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("module", ["numpy", "click", "tokenizers"])
@pytest.mark.parametrize("start", [["-m", "headwise"], [Path(sys.executable).with_name("headwise")]], ids=["-m", "bin"])
def test_an_interruption_during_start_up_is_quiet(command, module, start, tmp_path):
    result = interrupted_on_import(module, tmp_path, *start, *command[3:], "hi")
    assert (result.returncode, result.stdout, result.stderr.strip()) == (130, "", "Interrupted.")


def test_another_program_keeps_its_own_interruptions(tmp_path):
    code = "try:\n import headwise\nexcept KeyboardInterrupt:\n print('caught')"
    assert interrupted_on_import("numpy", tmp_path, "-c", code).stdout == "caught\n"
