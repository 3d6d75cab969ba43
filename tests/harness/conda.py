"""Installs packages from conda-forge without conda."""

import os
import sys
from pathlib import Path

from harness import cache, process


def install(name: str, specs: list[str]) -> Path:
    """Returns the prefix of an environment that holds `specs`."""
    # In a process of its own, because rattler leaves threads behind and our callers fork.
    command = [sys.executable, "-m", __name__]

    def build(prefix: Path) -> None:
        process.run([*command, prefix, *specs], timeout=1800)

    return cache.entry(name, build)


async def _install(prefix: Path, specs: list[str]) -> None:
    import rattler

    downloads = cache.root() / "conda-downloads"
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, target_prefix=prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    import asyncio

    asyncio.run(_install(Path(sys.argv[1]), sys.argv[2:]))
    # Its threads can crash the interpreter's orderly exit.
    os._exit(0)
