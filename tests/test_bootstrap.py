"""`bootstrap.py`, with the real pip and an index on loopback, whose packages are empty stand-ins."""

import functools
import http.server
import importlib.util
import os
import shutil
import sys
import sysconfig
import threading
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from helpers import ROOT
from rltrain.config.loading import load_config, to_yaml

# The project's build backend hands over a finished wheel, which spares each test the install of setuptools.
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import glob, shutil

def build_editable(folder, *_, **__):
    [wheel] = glob.glob("*.whl")
    shutil.copy(wheel, folder)
    return wheel

build_wheel = build_editable
"""
FAILING_UV = "import pathlib, sys; pathlib.Path('asked-of-uv').write_text(' '.join(sys.argv)); sys.exit(2)"


def write_wheel(folder, name, version, lines=(), program=""):
    folder.mkdir(parents=True, exist_ok=True)
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__main__.py", program)
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        headers = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *lines]
        wheel.writestr(f"{info}/METADATA", "\n".join(headers))
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def bootstrap(tmp_path, monkeypatch):
    """The module, as it is in a new checkout."""
    monkeypatch.delenv("UV_TORCH_BACKEND", raising=False)
    spec = importlib.util.spec_from_file_location("bootstrap", shutil.copy(ROOT / "bootstrap.py", tmp_path))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    extra = ["Provides-Extra: ray", "Requires-Dist: ray; extra == 'ray'"]
    write_wheel(tmp_path, "project", "1", ["Requires-Dist: torch>=2.6", *extra])
    Path("pyproject.toml").write_text(PYPROJECT)
    Path("backend.py").write_text(BACKEND)
    return module


@pytest.fixture(scope="module")
def blank_venv(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("only on Linux is the CPU build of torch another than the plain one")
    folder = tmp_path_factory.mktemp("blank")
    venv.create(folder, with_pip=True, symlinks=True)
    return folder


@pytest.fixture
def index(bootstrap, blank_venv, tmp_path, monkeypatch):
    """The folder of pip's only index, on a machine with no GPU. It has the plain torch."""
    shutil.copytree(blank_venv, bootstrap.VENV, symlinks=True)
    monkeypatch.setattr(bootstrap, "has_gpu", lambda: False)
    folder = tmp_path / "index"
    write_wheel(folder / "torch", "torch", "2.9.0")
    write_wheel(folder / "ray", "ray", "1")
    write_wheel(folder / "uv", "uv", "1", program=FAILING_UV)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        for name in [each for each in os.environ if each.startswith("PIP_")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield folder
        server.shutdown()


def installed():
    packages = sysconfig.get_path("purelib", "venv", {"base": ".venv"})
    return {each.name: each.version for each in metadata.distributions(path=[packages])}


@pytest.mark.slow
def test_the_cpu_build_wins_over_a_newer_plain_one(bootstrap, index):
    write_wheel(index / "torch", "torch", "2.7.0+cpu")
    write_wheel(index / "torch", "torch", "2.8.0+cpu")
    bootstrap.install(set())
    assert installed()["torch"] == "2.8.0+cpu"
    assert not {"uv", "ray"} & installed().keys()


@pytest.mark.slow
def test_the_plain_build_comes_where_uv_cannot_reach_the_cpu_build(bootstrap, index, capsys):
    bootstrap.install({"ray"})
    assert "--torch-backend cpu" in Path("asked-of-uv").read_text()
    assert installed()["torch"] == "2.9.0"
    assert "ray" in installed()
    assert "the plain one" in capsys.readouterr().err


def test_an_install_is_repeated_only_for_a_new_extra_or_a_changed_project(bootstrap, mocker):
    bootstrap.VENV.mkdir()
    for name in ("venv", "install_fitting_torch", "run_module"):
        mocker.patch.object(bootstrap, name)
    pip = mocker.patch.object(bootstrap, "pip_install")
    for extras in (set(), set(), {"ray"}, set(), {"plot"}, {"ray"}):
        bootstrap.install(extras)
    Path("pyproject.toml").write_text("changed")
    bootstrap.install(set())
    assert [call.args[1] for call in pip.call_args_list] == [".", ".[ray]", ".[plot,ray]", ".[plot,ray]"]

    pip.return_value = False
    for _ in range(2):
        with pytest.raises(SystemExit, match="install failed"):
            bootstrap.install({"tune"})


@pytest.mark.parametrize(
    ("system", "has_gpu", "chosen", "backends"),
    [
        ("linux", False, "", ["cpu"]),
        ("linux", True, "", ["auto"]),
        ("linux", True, "cpu", ["cpu"]),
        ("win32", False, "", []),
        ("win32", True, "", ["auto"]),
        ("win32", False, "cu128", ["cu128"]),
        ("darwin", False, "", []),
    ],
)
def test_the_build_follows_the_machine(bootstrap, mocker, monkeypatch, system, has_gpu, chosen, backends):
    monkeypatch.setenv("UV_TORCH_BACKEND", chosen)
    mocker.patch.object(bootstrap, "sys", platform=system)
    mocker.patch.object(bootstrap, "platform").machine.return_value = "arm64"
    mocker.patch.object(bootstrap, "has_gpu", return_value=has_gpu)
    mocker.patch.object(bootstrap, "shutil").which.return_value = None
    mocker.patch.object(bootstrap, "install_torch_with_pip", return_value=False)
    uv = mocker.patch.object(bootstrap, "install_torch_with_uv")
    bootstrap.install_fitting_torch()
    assert [call.args[0] for call in uv.call_args_list] == backends


@pytest.mark.parametrize(
    ("listing", "backend"), [("6.1\n", "cu126"), ("7.5\n", "auto"), ("12.0\n", "auto"), ("?", "auto")]
)
def test_an_old_card_gets_a_build_with_kernels_for_it(bootstrap, mocker, monkeypatch, listing, backend):
    monkeypatch.delenv("UV_TORCH_BACKEND", raising=False)
    mocker.patch.object(bootstrap, "sys", platform="win32")
    mocker.patch.object(bootstrap, "shutil")
    mocker.patch.object(bootstrap, "subprocess").run.return_value = mocker.Mock(returncode=0, stdout=listing)
    pip = mocker.patch.object(bootstrap, "install_torch_with_pip")
    bootstrap.install_fitting_torch()
    pip.assert_called_once_with(backend)


def test_an_intel_mac_is_told_why_not(bootstrap, mocker):
    mocker.patch.object(bootstrap, "sys", platform="darwin", exit=sys.exit)
    mocker.patch.object(bootstrap, "platform").machine.return_value = "x86_64"
    with pytest.raises(SystemExit, match="Intel Macs"):
        bootstrap.install_fitting_torch()


@pytest.mark.parametrize(
    ("command", "extras"),
    [
        ("rltrain config/ppo/CartPole.yaml --run-id pytest", set()),
        ("rltrain absent.yaml --auto", set()),
        ("rltrain config/ppo/TicTacToe.yaml", {"examples"}),
        ("rltrain --dashboard --ray", {"dashboard", "examples", "ray"}),
        ("rltrain --set cluster_settings.ray=local", {"ray"}),
        ("rltrain tune config/ppo/CartPole.yaml", {"tune"}),
        ("rltrain plot results/x", {"plot"}),
        ("rltrain eval Walker.onnx", {"onnxruntime"}),
        ("rltrain eval results/x --onnx", {"onnxruntime"}),
        ("rltrain record results/x --out x.gif", {"examples"}),
        ("rltrain --set stats_writers=[wandb,mlflow]", {"wandb", "mlflow"}),
        ("rltrain pull someone/model", {"hub"}),
        ("mkdocs serve", {"docs"}),
        ("pytest -n 2", {"dev"}),
        ("python -m mypy", {"dev"}),
    ],
)
def test_a_command_gets_the_extras_that_it_needs(bootstrap, monkeypatch, command, extras):
    monkeypatch.chdir(ROOT)
    assert bootstrap.extras_for(command.split()) == extras


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_config_is_read_without_its_comments(bootstrap, encoding):
    Path("a.yaml").write_text("# ray: café\ndemo_path: minari:door-v0\n", encoding)
    assert bootstrap.extras_for(["rltrain", "a.yaml"]) == {"minari"}


def test_the_config_that_a_run_has_saved_calls_for_no_extra_that_it_leaves_unset(bootstrap):
    Path("configuration.yaml").write_text(to_yaml(load_config({"default_settings": {"max_steps": 1}})))
    assert bootstrap.extras_for(["rltrain", "configuration.yaml"]) == set()


def test_every_extra_is_one_of_the_project(bootstrap):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert bootstrap.EXTRAS.keys() <= project["optional-dependencies"].keys()
