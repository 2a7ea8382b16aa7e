"""Plugins found as installed ones are: through dist-info folders on the path of a new process."""

import json
import os
import subprocess
import sys
from textwrap import dedent

import pytest

HEAD = """
import headwise as hw
from headwise.backend import ReferenceBackend
from headwise.plugins import BackendInfo, hookimpl
"""


def plugin(name, *, before="", after="", contract=1, create="lambda option: Mine()", extra=""):
    return f"""{HEAD}
{before}
class Mine(ReferenceBackend):
    name = {name!r}

@hookimpl
def headwise_backends():
    return [BackendInfo(name={name!r}, create={create}, contract={contract!r}, version="2.5", {extra})]
{after}
"""


def install(folder, distribution, source, entry=None, module=None):
    module = module or distribution.replace("-", "_")
    info = folder / f"{distribution.replace('-', '_')}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[headwise]\n{entry or distribution} = {module}\n")
    if source is not None:
        (folder / f"{module}.py").write_text(source)


def python(folders, *arguments):
    path = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {name: value for name, value in os.environ.items() if name != "HEADWISE_DEVICE"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment | {"PYTHONPATH": path}, capture_output=True, text=True, check=False)


def run(folders, script):
    result = python(folders, "-W", "error", "-c", "import headwise as hw\n" + dedent(script))
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


BROKEN = {
    "raises": ("raise OSError('libfoo.so.3 is missing')", "raises (raises) failed to load: OSError: libfoo.so.3"),
    "exits": ("import sys; sys.exit('no licence')", "SystemExit: no licence"),
    "unparsable": ("def f(:", "SyntaxError"),
    "absent": (None, "No module named 'absent'"),
    "newer": (plugin("newer", contract=2), "contract version 2, and this headwise supports versions up to 1"),
    "quoted": (plugin("quoted", contract="1"), "contract version '1'"),
    "unmarked": (plugin("unmarked").replace("@hookimpl", ""), "marked with @hookimpl"),
    "misspelt": (plugin("misspelt").replace("headwise_backends", "headwise_backend"), "one of headwise_backends"),
    "arguments": (plugin("arguments").replace("backends()", "backends(device)"), "PluginValidationError"),
    "no-records": (f"{HEAD}@hookimpl\ndef headwise_backends(): return ['x']", "a list of BackendInfo, got 'x'"),
    "no-library": (plugin("no-library", create="lambda o: __import__('foo_lib')"), "No module named 'foo_lib'"),
    "quits": (plugin("quits", create="lambda o: __import__('sys').exit('no driver')"), "SystemExit: no driver"),
    "a-class": (plugin("a-class", create="lambda option: Mine"), "got the class Mine"),
    "misnamed": (plugin("misnamed", create="lambda option: ReferenceBackend()"), "name must be 'misnamed'"),
}


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for name, (source, _) in BROKEN.items():
        install(folder, name, source)
    for distribution in ("clash-one", "clash-two", "clash-three"):
        install(folder, distribution, plugin("shared"), entry="shared")
    install(folder, "reserved", plugin("cuda"))
    install(folder, "old-numpy", plugin("numpy", contract=0), entry="numpy")
    install(folder, "no-commands", plugin("commands", after="@hookimpl\ndef headwise_commands(): raise KeyError(7)"))
    install(folder, "lost", plugin("lost", extra="locate=lambda array: 1 / 0"))
    install(folder, "good", plugin("good"))
    return [folder]


@pytest.fixture(scope="module")
def listing(crowded):
    result = python(crowded, "-m", "headwise", "devices", "--json")
    assert (result.returncode, result.stderr) == (0, "")
    return {record["name"]: record for record in json.loads(result.stdout)}


@pytest.mark.parametrize("name", BROKEN)
def test_devices_says_what_is_wrong_with_a_plugin(listing, name):
    assert not listing[name]["available"]
    assert BROKEN[name][1] in listing[name]["reason"]


def test_a_clash_names_every_claimant_and_lets_none_win(listing):
    assert not listing["shared"]["available"]
    assert all(f"clash-{number}" in listing["shared"]["reason"] for number in ("one", "two", "three"))


def test_a_reserved_name_is_refused(listing):
    assert "none of reference, cpu, cuda" in listing["cuda from reserved (reserved)"]["reason"]


def test_a_problem_shows_beside_a_working_backend_of_the_same_name(listing):
    assert listing["numpy"]["available"]
    assert "old-numpy (old_numpy) was written for backend contract version 0" in listing["numpy (plugin)"]["reason"]


def test_a_failing_hook_costs_only_itself(listing):
    assert listing["commands"]["available"]
    assert "headwise_commands" in listing["no-commands"]["reason"]
    assert "KeyError: 7" in listing["no-commands"]["reason"]


def test_the_other_backends_work(crowded, listing):
    assert listing["good"]["version"] == "2.5"
    script = """
        import numpy as np
        for device in ("good", "reference", "numpy", "example", "cpu"):
            layer = hw.MultiHeadAttention(8, 2, seed=0, device=device)
            x = hw.asarray(np.arange(24).reshape(1, 3, 8) / 24, device=device, dtype="float32")
            print(layer.device, round(float(hw.to_numpy(layer(x)).sum()), 3))
    """
    devices, sums = zip(*map(str.split, run(crowded, script)), strict=True)
    assert devices == ("good", "reference", "numpy", "example", "numpy")
    assert len(set(sums)) == 1


@pytest.mark.parametrize(
    ("device", "cause"),
    [("raises", "libfoo.so.3"), ("shared", "clash-two"), ("newer", "version 2"), ("typo", "`headwise devices` says")],
)
def test_asking_for_a_broken_one_shows_its_cause(crowded, device, cause):
    result = python(crowded, "-m", "headwise", "diff", "good", device)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_the_table_of_devices_has_the_causes_too(tmp_path):
    install(tmp_path, "raises", r"raise OSError('\x1b[2J[red]libfoo')")
    result = python([tmp_path], "-m", "headwise", "devices")
    assert result.returncode == 0
    assert r"raises: the plugin raises (raises) failed to load: OSError: \x1b[2J[red]libfoo" in result.stdout


def test_copies_of_one_plugin_merge(tmp_path):
    """The same distribution on the path twice, a second entry point to its module, and a registration by hand."""
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        install(folder, "twice", plugin("twice"))
    install(folders[1], "bundle", None, module="twice")
    script = """
        import twice
        from headwise._registry import registry
        hw.register_plugin(twice)
        hw.register_plugin(twice)
        print(hw.get_backend("twice").name, registry().problems)
    """
    assert run(folders, script) == ["twice {}"]


@pytest.mark.parametrize("first", ["hw.get_backend()", "import eager"])
@pytest.mark.parametrize("place", ["before", "after"])
def test_a_plugin_may_use_headwise_while_it_is_imported(tmp_path, place, first):
    install(tmp_path, "eager", plugin("eager", **{place: "FOUND = hw.Linear(2, 2).device"}))
    script = f"""
        {first}
        import eager
        from headwise._registry import registry
        print(eager.FOUND, hw.get_backend("eager").name, registry().problems)
    """
    assert run([tmp_path], script) == ["numpy eager {}"]


def test_a_plugin_may_register_itself(tmp_path):
    install(tmp_path, "itself", plugin("itself", after="import sys; hw.register_plugin(sys.modules[__name__])"))
    assert run([tmp_path], "print(hw.get_backend('itself').name)") == ["itself"]


def test_no_array_library_is_imported_until_its_device_is_asked_for():
    script = """
        import sys
        from headwise._cli.main import build
        build()
        hw.get_backend("numpy")
        print(sorted({"array_api_strict", "torch", "matplotlib"} & sys.modules.keys()))
    """
    assert run([], script) == ["[]"]
