"""Run a command in this checkout's `.venv`, which is created and filled first if need be.

python bootstrap.py rltrain config/ppo/CartPole.yaml --run-id cartpole
python bootstrap.py pytest
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")


def install() -> None:
    stamp = VENV / "installed-from"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    if not shutil.which("pip", path=SCRIPTS):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    if subprocess.call([SCRIPTS / "python", "-m", "pip", "install", "--editable", ".[dev]"], cwd=ROOT):
        sys.exit("The install failed; pip's messages above give the cause.")
    stamp.write_text(wanted)


def main(command: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 - this file is the first that an old Python meets
        sys.exit("rltrain needs Python 3.11 or later.")
    if not command:
        sys.exit(__doc__)
    install()
    path = f"{SCRIPTS}{os.pathsep}{os.environ.get('PATH', '')}"
    program = shutil.which(command[0], path=path) or sys.exit(f"No such command: {command[0]}")
    # Ctrl-C reaches the command too. Stay until it has saved.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call([program, *command[1:]], env={**os.environ, "PATH": path})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
