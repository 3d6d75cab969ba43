"""A real Apicurio Registry, which has the REST API of Confluent's schema registry."""

import shutil
import tempfile
import urllib.request
import zipfile
from pathlib import Path

from harness import cache, java, ports, seccomp
from harness.process import Process
from harness.wait import DEADLINE, until

# Later versions need parts that not every mirror of Maven Central has.
VERSION = "2.1.5.Final"

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_QUARKUS_BUILD = "io.quarkus:quarkus-maven-plugin:2.2.3.Final:build"
# Maven Central has its JSON Schema library under another name.
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion><groupId>binrelay</groupId><artifactId>tests</artifactId><version>1</version>
  <dependencyManagement><dependencies><dependency>
    <groupId>io.apicurio</groupId><artifactId>apicurio-registry</artifactId><version>{VERSION}</version>
    <type>pom</type><scope>import</scope>
  </dependency></dependencies></dependencyManagement>
  <dependencies>
    <dependency>
      <groupId>io.apicurio</groupId><artifactId>apicurio-registry-app</artifactId><version>{VERSION}</version>
      <exclusions><exclusion>
        <groupId>com.github.everit-org.json-schema</groupId><artifactId>*</artifactId>
      </exclusion></exclusions>
    </dependency>
    <dependency>
      <groupId>com.github.erosb</groupId><artifactId>everit-json-schema</artifactId><version>1.14.1</version>
    </dependency>
  </dependencies>
</project>"""


def jars() -> Path:
    """It is published as a plain jar, which Quarkus has to make into a program."""

    def build(directory: Path) -> None:
        java.maven(directory, _POM, java.COPY_DEPENDENCIES, "-DincludeArtifactIds=apicurio-registry-app")
        with zipfile.ZipFile(directory / f"target/dependency/apicurio-registry-app-{VERSION}.jar") as app:
            app.extract("application.properties", directory / "target/classes")
        index = "-Dquarkus.index-dependency.app"
        beans = [f"{index}.group-id=io.apicurio", f"{index}.artifact-id=apicurio-registry-app"]
        java.maven(directory, _POM, *beans, _QUARKUS_BUILD)

    return cache.entry(f"apicurio-{java.digest(_POM)}", build) / "target"


class SchemaRegistry:
    """One node on loopback. Its global compatibility level is BACKWARD."""

    def __init__(self) -> None:
        libraries = jars()
        self.directory = Path(tempfile.mkdtemp(prefix="binrelay-registry-"))
        self.port = ports.reserve()
        self.url = f"http://{ports.HOST}:{self.port}/apis/ccompat/v6"
        settings = {
            "quarkus.http.host": ports.HOST,
            "%prod.quarkus.http.port": self.port,
            # In a file, written at each commit, so that a kill loses nothing.
            "%prod.quarkus.datasource.jdbc.url": f"jdbc:h2:file:{self.directory}/data;WRITE_DELAY=0",
            "%prod.quarkus.datasource.jdbc.initial-size": 1,
            "%prod.quarkus.datasource.jdbc.min-size": 1,
            # It would report errors to a Sentry server that the environment names.
            "sentry.dsn": "noop://localhost",
            # Otherwise its transaction manager opens a port, to use the number as an id.
            "CoreEnvironmentBean.processImplementationClassName": "com.arjuna.ats.internal.arjuna.utils.UuidProcessId",
            "java.io.tmpdir": self.directory,
        }
        options = [*java.FRUGAL, *(f"-D{name}={value}" for name, value in settings.items())]
        self._command = java.command(libraries, "io.apicurio.registry.RegistryQuarkusMain", options=options)
        self._process: Process | None = None
        self.start()
        body, headers = b'{"compatibility": "BACKWARD"}', {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/config", body, headers, method="PUT")
        _OPENER.open(request, timeout=DEADLINE).close()

    def start(self) -> None:
        """Starts it again, unless it is running."""
        if self._process and self._process.running:
            return
        never_sync = seccomp.answer(seccomp.SYNC_CALLS, 0)
        node = self._process = Process(self._command, self.directory / "node.log", before_exec=never_sync)
        until(lambda: ports.is_open(self.port, node.check), "the schema registry to listen", 240)

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.directory)
        ports.release(self.port)
