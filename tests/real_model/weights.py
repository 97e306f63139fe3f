"""Keeps the model as GGUF in the cache that holds Kafka and Redis."""

import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import click

from stepline import SteplineError
from stepline.operators.local import programs

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Needed once, so they go into a throwaway environment and stay out of the lock file.
_PACKAGES = ["gguf", "huggingface_hub", "ml_dtypes", "safetensors", "sentencepiece"]


def gguf_file():
    folder = programs.cache_folder() / MODEL.partition("/")[2].lower()
    path = folder / "q8_0.gguf"
    with programs.filling(folder) as empty:
        if empty:
            click.echo(f"Fetching {MODEL} and converting it into {path}", err=True)
            folder.mkdir()
            with tempfile.TemporaryDirectory() as scratch:
                converter = Path(__file__).with_name("convert.py")
                if not _succeeds(
                    _python_with_packages(Path(scratch)), "-P", converter, MODEL, path
                ):
                    raise SteplineError(f"Cannot fetch or convert {MODEL}. The reason is above.")
    return path


def _python_with_packages(folder):
    venv.create(folder, symlinks=True)
    python = folder / "bin" / "python"
    arguments = ["--python", python, "install", "--quiet", *_PACKAGES]
    # As in scripts/setup: uv is quicker, but does not know how pip is set up.
    by_uv = shutil.which("uv") and _succeeds("uv", "pip", *arguments[2:], *arguments[:2])
    if not (by_uv or _succeeds(sys.executable, "-m", "pip", *arguments)):
        raise SteplineError(f"Cannot install {', '.join(_PACKAGES)}. The reason is above.")
    return python


def _succeeds(*command):
    return subprocess.run(command, stdout=sys.stderr, check=False).returncode == 0
