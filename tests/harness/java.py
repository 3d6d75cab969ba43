"""Java programs and their libraries from Maven Central. Asking for one installs it."""

import functools
import hashlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from harness import cache, conda, process
from harness.process import Command

SOURCES = Path(__file__).with_name("jvm")

_OLDEST_JDK = 17
COPY_DEPENDENCIES = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
# Some POMs name other repositories, which Maven would ask too.
_CENTRAL_ONLY = """<settings><mirrors>
  <mirror><id>none</id><mirrorOf>*,!central</mirrorOf><url>file:///nonexistent</url></mirror>
</mirrors></settings>"""

# Tests start many short-lived JVMs side by side, so a quick, cheap start matters more than peak speed.
FRUGAL = ("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")


def libraries(name: str, artifacts: Sequence[str]) -> Path:
    """The directory of the jars of `artifacts`, each "group:artifact:version", and of all that they need."""
    return libraries_of(name, _pom(artifacts))


def libraries_of(name: str, pom: str) -> Path:
    """The directory of the jars that a POM needs."""

    def build(directory: Path) -> None:
        maven(directory, pom, COPY_DEPENDENCIES, "-DincludeScope=runtime", f"-DoutputDirectory={directory / 'jars'}")

    return cache.entry(f"{name}-{digest(pom)}", build) / "jars"


def maven(directory: Path, pom: str, *arguments: str) -> None:
    """Runs Maven in `directory` on `pom`."""
    (directory / "pom.xml").write_text(pom)
    (directory / "settings.xml").write_text(_CENTRAL_ONLY)
    environment = ["env", f"JAVA_HOME={_home()}", f"MAVEN_OPTS={' '.join(FRUGAL)}"]
    options = ["--batch-mode", "--quiet", f"-Dmaven.repo.local={cache.root() / 'maven-downloads'}"]
    files = [f"--file={directory / 'pom.xml'}", f"--global-settings={directory / 'settings.xml'}"]
    process.run([*environment, _maven(), *options, *files, *arguments], timeout=1800)


def canal_client() -> Path:
    return libraries("canal-client", [f"com.alibaba.otter:canal.{part}:1.1.8" for part in ("client", "protocol")])


def canal_parser() -> Path:
    return libraries("canal-parser", ["com.alibaba.otter:canal.parse:1.1.7"])


def canal_server() -> Path:
    """1.1.7 is the last version whose server is on Maven Central."""
    parts = ("canal.server", "canal.instance.manager", "connector.core")
    return libraries("canal-server", [f"com.alibaba.otter:{part}:1.1.7" for part in parts])


def debezium() -> Path:
    parts = [f"io.debezium:debezium-{part}:3.6.1.Final" for part in ("embedded", "connector-mysql")]
    return libraries("debezium", [*parts, "org.slf4j:slf4j-simple:1.7.36"])


def compiled(source: Path, jars: Path) -> Path:
    """The directory of the classes of one source file, compiled against `jars`."""

    def build(directory: Path) -> None:
        options = [*(f"-J{option}" for option in FRUGAL), "-proc:none", "-encoding", "UTF-8"]
        process.run([_home() / "bin/javac", *options, "-cp", jars / "*", "-d", directory, source])

    return cache.entry(f"classes-{source.stem}-{digest(source.read_text() + str(jars))}", build)


def command(
    jars: Path, main: str | Path, *arguments: str | Path, heap: str = "128m", options: Sequence[str] = FRUGAL
) -> Command:
    """The command that runs `main`: a class in `jars`, or a source file whose class is named after it."""
    path = [jars / "*"]
    if isinstance(main, Path):
        path.insert(0, compiled(main, jars))
        main = main.stem
    settings = [f"-Xmx{heap}", "-Dfile.encoding=UTF-8", "-Djava.net.preferIPv4Stack=true", *options]
    return [_home() / "bin/java", *settings, "-cp", os.pathsep.join(map(str, path)), main, *arguments]


@functools.cache
def _home() -> Path:
    if javac := shutil.which("javac"):
        home = Path(javac).resolve().parent.parent
        release = home / "release"
        version = re.search(r'JAVA_VERSION="(\d+)', release.read_text()) if release.exists() else None
        if version and int(version[1]) >= _OLDEST_JDK:
            return home
    return _from_conda() / "lib/jvm"


def _maven() -> Path:
    return Path(shutil.which("mvn") or _from_conda() / "bin/mvn")


def _from_conda() -> Path:
    return conda.install(f"java-{_OLDEST_JDK}", [f"openjdk {_OLDEST_JDK}.*", "maven 3.9.*"])


def _pom(artifacts: Sequence[str]) -> str:
    def coordinates(artifact: str) -> str:
        tags = zip(("groupId", "artifactId", "version"), artifact.split(":"), strict=True)
        return "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags)

    dependencies = "".join(f"<dependency>{coordinates(artifact)}</dependency>" for artifact in artifacts)
    return (
        f"<project><modelVersion>4.0.0</modelVersion>{coordinates('binrelay:tests:1')}"
        f"<dependencies>{dependencies}</dependencies></project>"
    )


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
