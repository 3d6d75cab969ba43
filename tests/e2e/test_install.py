"""What is shipped: the two ways to `cargo install`, and the systemd unit."""

import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest

from e2e.queues import SHOP
from harness import debian, ports, process
from harness.monitoring import request
from harness.relay import DRIVERS

pytestmark = [pytest.mark.full, pytest.mark.every_driver, pytest.mark.parametrize("driver", DRIVERS[:1])]

ROOT = Path(__file__).parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or ROOT / "target") / "install-test"


def checkout(directory):
    """The working tree as a repository of its own, so that changes count before they are committed."""
    for name in process.run(["git", "-C", ROOT, "ls-files", "-z", "-co", "--exclude-standard"]).split("\0"):
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    git = [
        "git",
        "-C",
        directory,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=no",
    ]
    for command in (["init"], ["add", "."], ["commit", "-m", "test"]):
        process.run([*git, *command])
    return directory


def packaged(repository, directory):
    """Options with which `cargo install` builds from the workspace's packages, as if they were published."""
    manifest = ["--manifest-path", repository / "Cargo.toml", "--target-dir", directory]
    process.run(["cargo", "package", "--workspace", "--locked", "--no-verify", *manifest])
    packages = {}
    for file in directory.glob("package/*.crate"):
        assert file.stat().st_size < 1 << 20
        with tarfile.open(file) as archive:
            assert not {name.split("/")[1] for name in archive.getnames()} & {"tests", "perf", "fuzz"}
            archive.extractall(directory, filter="data")
        packages[file.stem.rpartition("-")[0]] = directory / file.stem
    root = packages.pop("binrelay")
    assert sorted(packages) == ["binrelay-binlog", "binrelay-cdc", "binrelay-sinks"]
    patches = [f"--config=patch.crates-io.{name}.path='{path}'" for name, path in packages.items()]
    # The lock file expects them in the registry. This changes nothing else in it.
    process.run(["cargo", "update", "--workspace", "--manifest-path", root / "Cargo.toml", *patches])
    return ["--path", root, *patches]


def test_installed_binaries_run_without_their_sources(lab, monkeypatch):
    repository = checkout(lab.directory / "sources/repository")
    origins = {"git": ["--git", repository.as_uri(), "binrelay"]}
    origins["package"] = packaged(repository, lab.directory / "sources/package")
    for name, origin in origins.items():
        # Cargo takes git checkouts and packages for unchanged, and would reuse an earlier run's crates.
        own = [f"--package=binrelay{it}" for it in ("", "-binlog", "-cdc", "-sinks")]
        process.run(["cargo", "clean", "--manifest-path", ROOT / "Cargo.toml", "--target-dir", TARGET, *own])
        options = ["--locked", "--debug", "--target-dir", TARGET, "--root", lab.directory / name]
        process.run(["cargo", "install", *options, *origin], timeout=3600)
    shutil.rmtree(lab.directory / "sources")

    source = lab.server()
    source.sql(f"{SHOP}; INSERT INTO shop.orders VALUES (1, 'installed')")
    for name in origins:
        installed, free = lab.directory / name / "bin/binrelay", f"{ports.HOST}:0"
        demo = lab.spawn([installed, "demo", "--seconds", "2", "--listen", free, "--listen-http", free], name)
        assert demo.wait() == 0
        assert "inserts: crm.people" in (lab.directory / f"{name}.log").read_text()
        monkeypatch.setenv("BINRELAY_BIN", str(installed))
        relay = lab.relay(source)
        replica = lab.replica(relay.endpoint())
        replica.wait_for(source)
        assert replica.server.contents() == source.contents()
        assert "status.json" in request(relay.ports["http"], "/")[1]


def test_systemd_takes_the_unit(lab):
    unit = (ROOT / "conf/binrelay.service").read_text()
    # It insists that the programs exist.
    program = shutil.which("true")
    (file := lab.directory / "binrelay.service").write_text(unit.replace("/usr/local/bin/binrelay", program))
    analyze = shutil.which("systemd-analyze") or debian.unpack("systemd", ["systemd"]) / "bin/systemd-analyze"
    verdict = subprocess.run([analyze, "verify", "--recursive-errors=no", file], capture_output=True, check=False)
    # An unknown key is only a warning.
    assert (verdict.returncode, verdict.stderr) == (0, b"")
