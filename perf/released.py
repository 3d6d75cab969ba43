"""The first release of binrelay, built from this repository's history, as a baseline."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from harness import cache, process
from harness.process import Command

COMMIT = "6764db1"
NAME = f"binrelay at {COMMIT}"


def binary() -> Path:
    return cache.entry(f"binrelay-{COMMIT}", _build) / "binrelay"


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Relays that start meanwhile run that release."""
    with mock.patch.dict(os.environ, BINRELAY_BIN=str(binary())):
        yield


def _build(directory: Path) -> None:
    source = directory / "source"
    process.run(["git", "clone", "--shared", "--no-checkout", Path(__file__).parents[1], source])
    process.run(["git", "-C", source, "checkout", COMMIT])
    options: Command = ["--release", "--locked", "--no-default-features", "--target-dir", source / "target"]
    process.run(["cargo", "build", *options, "--manifest-path", source / "Cargo.toml"], timeout=3600)
    shutil.copy(source / "target/release/binrelay", directory)
    shutil.rmtree(source)
