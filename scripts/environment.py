"""Creates and updates the checkout's virtual environment, for the scripts in this directory."""

import compileall
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def prepare_environment(*extras: str) -> str:
    """Install urbanchunks with `extras` unless that is up to date, and return the interpreter.

    The environment is `$URBANCHUNKS_VENV` if that is set. Otherwise each Python version has its
    own, such as `.venv-3.15`.
    """
    if sys.version_info < (3, 14):  # noqa: UP036
        sys.exit(f"urbanchunks requires Python 3.14 or later, got {sys.version.split()[0]}.")
    # pip byte-compiles every package but an editable one, and Python may be told not to.
    compileall.compile_dir(ROOT / "urbanchunks", quiet=2)
    default_directory = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
    directory = Path(os.environ.get("URBANCHUNKS_VENV", default_directory))
    python = directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    pins = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    fingerprint = hashlib.sha256(pins + bytes(ROOT)).hexdigest()
    marker_files = [directory / f"has-{extra}" for extra in ("urbanchunks", *extras)]
    if all(path.exists() and path.read_text() == fingerprint for path in marker_files):
        return str(python)
    print(f"Setting up {directory}. This takes a minute or two, once.", file=sys.stderr)
    if not (directory / "pyvenv.cfg").exists():
        # A copied interpreter loses its relative library path, and loads the system's libraries.
        venv.create(directory, with_pip=True, symlinks=os.name != "nt")
    project = f"{ROOT}[{','.join(extras)}]" if extras else str(ROOT)
    if not install_packages(str(python), "-e", project):
        sys.exit("The installation failed. pip's messages are above.")
    for path in marker_files:
        path.write_text(fingerprint)
    return str(python)


def install_packages(python: str, *requirements: str) -> bool:
    """Install `requirements` at the pinned versions, and return whether pip succeeded."""
    command = [python, "-m", "pip", "install", "-q", "-c", str(ROOT / "constraints.txt")]
    return subprocess.call([*command, *requirements], stdout=sys.stderr) == 0


def run_and_exit(*command: str, **options: object) -> None:
    """Run `command`, and exit with its exit code."""
    with subprocess.Popen(command, **options) as process:
        try:
            sys.exit(process.wait())
        except KeyboardInterrupt:  # the command has received the signal too
            sys.exit(process.wait())
