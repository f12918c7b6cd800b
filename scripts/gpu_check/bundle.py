"""Packs the check for a machine that has Python 3.12, PyTorch and Transformers, and no network."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDER = "lookonce-gpu-check"  # The bundle unpacks to this folder.
PACKAGES = ROOT / "bundled_packages"  # This folder exists only in an unpacked bundle.
MAX_BYTES = 50 * 10**6

_SOURCES = ("conf", "recipe", "scripts", "trainer", "workers", "tests/support", "tests/cpu_shims")
# These are packed in the installed versions. Those on the last line have compiled code, which does not link to PyTorch.
_AS_INSTALLED = (
    *("hydra-core", "omegaconf", "antlr4-python3-runtime", "peft", "accelerate"),
    *("pytest", "pluggy", "iniconfig"),  # The tests' helpers import them.
    *("trl", "datasets", "dill", "multiprocess"),  # They work only where the machine has PyArrow and pandas.
    *("pillow", "psutil", "xxhash"),
)
# This torchvision is the one for PyTorch 2.11, the oldest that is supported.
_PINNED = ("megatron-core==0.16.1", "torchvision==0.26.0")
_TARGET = ("--python-version=3.12", *(f"--platform=manylinux_2_{minor}_x86_64" for minor in (28, 17)))


class PackError(Exception):
    pass


def pack(file: Path) -> int:
    """Writes the bundle, and returns its size in bytes."""
    if PACKAGES.is_dir():
        raise PackError("this is a bundle already. Pack in a clone of the project.")
    if file.is_dir() or not file.parent.is_dir():
        raise PackError("name a file in a folder that exists.")
    with tempfile.TemporaryDirectory(prefix="lookonce-pack-") as scratch:
        tree, staging = Path(scratch, FOLDER), Path(scratch, "draft.tar.gz")
        _copy_sources(tree)
        _install_packages(tree / PACKAGES.name)
        with tarfile.open(staging, "w:gz", compresslevel=6) as archive:
            archive.add(tree, FOLDER)
        if (size := staging.stat().st_size) >= MAX_BYTES:
            raise PackError(f"it would take {size / 1e6:.1f} MB, and the limit is {MAX_BYTES / 1e6:.0f}.")
        shutil.move(staging, file)
    return size


def commit() -> str | None:
    """Returns the commit of this clone, or the one from which this bundle was packed."""
    if (ROOT / "COMMIT").exists():
        return (ROOT / "COMMIT").read_text() or None
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return None
    described = subprocess.run(["git", "-C", ROOT, "describe", "--always", "--dirty"], capture_output=True, text=True)
    return described.stdout.strip() or None


def _copy_sources(tree: Path) -> None:
    for name in _SOURCES:
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
    # Without this file, any installed package of the same name would hide the folder.
    for name in ("scripts", "tests"):
        (tree / name / "__init__.py").touch()
    shutil.copy(ROOT / "docs/gpu-check.md", tree / "README.md")
    (tree / "COMMIT").write_text(commit() or "")


def _install_packages(folder: Path) -> None:
    wanted = [*(f"{name}=={metadata.version(name)}" for name in _AS_INSTALLED), *_PINNED]
    options = ["--no-deps", "--no-compile", f"--target={folder}", *_TARGET]
    pip = subprocess.run([sys.executable, "-m", "pip", "install", *options, *wanted], capture_output=True, text=True)
    if pip.returncode:
        raise PackError(f"pip could not fetch the packages:\n{pip.stderr}")
    shutil.rmtree(folder / "bin")
    # Transformers' processors need only torchvision's transforms, which are Python. Its compiled operators fit a
    # single build of PyTorch, so they are left out, with the module that registers them.
    shutil.rmtree(folder / "torchvision.libs")
    for library in (folder / "torchvision").glob("*.so"):
        library.unlink()
    (folder / "torchvision/_meta_registrations.py").write_text("")
