"""Run a command in this checkout's `.venv`, which first gets whatever that command needs.

python bootstrap.py rltrain config/ppo/CartPole.yaml --run-id cartpole
python bootstrap.py pytest
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
STAMP = VENV / "installed-from"  # the hash of pyproject.toml, then the extras that are installed

# An extra is installed once its pattern is found in the command, or in a config that the command names.
EXTRAS = {
    "dashboard": r"--dashboard|dashboard_port",
    "dev": r"(^|-m )(pytest|mypy|ruff|lint-imports)\b",
    "docs": r"(^|-m )mkdocs\b",
    "examples": r"pettingzoo:|--dashboard|dashboard_port|gif_every_steps|\.gif\b",
    "hub": r"rltrain (push|pull)\b",
    "minari": r"minari:",
    "mlflow": r"(?s)stats_writers.*\bmlflow\b",
    "onnxruntime": r"rltrain (eval|record|tournament) .*(\.|--)onnx\b|(?s:fixed_models.*\.onnx\b)",
    "plot": r"rltrain plot\b",
    "ray": r"--ray\b|\bray *[:=]",
    "tune": r"rltrain tune\b",
    "wandb": r"(?s)stats_writers.*\bwandb\b",
}


def main(command: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 - this file is the first that an old Python meets
        sys.exit("rltrain needs Python 3.11 or later.")
    if not command:
        sys.exit(__doc__)
    install(extras_for(command))
    path = f"{SCRIPTS}{os.pathsep}{os.environ.get('PATH', '')}"
    program = shutil.which(command[0], path=path) or sys.exit(f"No such command: {command[0]}")
    # Ctrl-C reaches the command too. Stay until it has saved.
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, lambda *_: None)
    return subprocess.call([program, *command[1:]], env={**os.environ, "PATH": path})


def extras_for(command: list[str]) -> set[str]:
    configs = [word for word in command if word.lower().endswith((".yaml", ".yml"))]
    text = "\n".join([" ".join(command), *map(settings_in, configs)])
    return {extra for extra, pattern in EXTRAS.items() if re.search(pattern, text)}


def settings_in(config: str) -> str:
    """Its ASCII, whatever the encoding, and without the comments and the keys that are set to null."""
    try:
        return re.sub(r"#.*|\w+: *null\b", "", Path(config).read_text("ascii", "ignore").replace("\0", ""))
    except OSError:  # the command itself will say why
        return ""


def install(extras: set[str]) -> None:
    project = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = set(STAMP.read_text().split()) if STAMP.exists() else set()
    if stamp >= {project, *extras}:
        return
    if not shutil.which("pip", path=SCRIPTS):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    packages = sysconfig.get_path("purelib", "venv", {"base": str(VENV)})
    if not any(metadata.distributions(name="torch", path=[packages])):
        install_fitting_torch()
    wanted = sorted(EXTRAS if "dev" in extras else extras | (stamp & EXTRAS.keys()))  # dev includes the others
    if not pip_install("--editable", f".[{','.join(wanted)}]" if wanted else "."):
        sys.exit("The install failed; pip's messages above give the cause.")
    if sys.dont_write_bytecode:  # otherwise Python compiles only what is imported, which is far less
        run_module("compileall", "-qq", "-j0", "-x", r"site-packages.*\btests\b", packages, quiet=True)
    STAMP.write_text(" ".join([project, *wanted]))


def install_fitting_torch() -> None:
    """The plain build has gigabytes of CUDA on Linux, and none on Windows. If this fails, pip takes it all the same."""
    if sys.platform == "darwin" and platform.machine() == "x86_64":
        sys.exit("rltrain needs torch 2.6, which has no build for Intel Macs. On Apple silicon, use an arm64 Python.")
    backend = os.environ.get("UV_TORCH_BACKEND") or (gpu_backend() if has_gpu() else "cpu")
    if backend == "cpu" and sys.platform != "linux":
        return
    if not (install_torch_with_pip(backend) or install_torch_with_uv(backend)):
        print("No build of torch for this hardware could be reached, so the plain one is installed.", file=sys.stderr)


def has_gpu() -> bool:
    """A driver's tool can be there without a card, as in many containers."""
    tools = filter(None, map(shutil.which, ["nvidia-smi", "rocm-smi"]))
    return any(subprocess.run([tool], capture_output=True).returncode == 0 for tool in tools)


def gpu_backend() -> str:
    """Uv's `auto` goes by the driver alone, but builds after CUDA 12.6 have dropped cards before the RTX 20xx."""
    query = ["--query-gpu=compute_cap", "--format=csv,noheader"]
    tool = shutil.which("nvidia-smi")
    listing = subprocess.run([tool, *query], capture_output=True, errors="replace").stdout if tool else ""
    capabilities = re.findall(r"^\d+\.\d+$", listing, re.M)
    return "cu126" if capabilities and float(capabilities[0]) < 7.5 else "auto"


def install_torch_with_pip(backend: str) -> bool:
    """From the indexes and folders that pip is configured with, if one has a version such as 2.6.0+cpu."""
    listing = run_module("pip", "index", "versions", "torch", quiet=True).stdout
    newest = re.search(rf"[\d.]+\+{re.escape(backend)}\b", listing)
    return newest is not None and pip_install("--no-deps", f"torch=={newest[0]}")


def install_torch_with_uv(backend: str) -> bool:
    """Uv knows where PyTorch publishes each build, and for `auto`, which of them suits the driver."""
    options = ["--torch-backend", backend, "--python", str(VENV), "--no-deps", "--no-cache"]
    return pip_install("uv") and run_module("uv", "pip", "install", *options, "torch").returncode == 0


def pip_install(*arguments: str) -> bool:
    return run_module("pip", "install", "--no-compile", *arguments).returncode == 0


def run_module(*words: str, quiet: bool = False) -> subprocess.CompletedProcess[str]:
    return subprocess.run([SCRIPTS / "python", "-m", *words], cwd=ROOT, capture_output=quiet, errors="replace")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
