"""Canal's server: from its jars on Maven Central, or an installed one with a copy of its settings."""

import contextlib
import shutil
import time
from pathlib import Path

from harness import java, ports
from harness.lab import Lab
from harness.ports import HOST
from harness.process import Process
from harness.server import Server
from harness.wait import until
from perf import debezium, loads, rows, usage
from perf.canal_client import Client, rows_in

_DESTINATION = "example"
_CLIENT_ID = 1001
# As in its start script.
_JVM_OPTIONS = ("-Xms2g", "-XX:+UseG1GC")
_LOGGING = """<configuration>
<appender name="out" class="ch.qos.logback.core.ConsoleAppender"><encoder><pattern>%m%n</pattern></encoder></appender>
<root level="WARN"><appender-ref ref="out"/></root>
</configuration>"""


def rows_per_cpu_second(lab: Lab, installed: Path | None, source: Server, expected: list[rows.Row]) -> float:
    """Warmed up as Debezium is."""
    port, metrics_port = ports.reserve(), ports.reserve()
    addresses = {"canal.port": port, "canal.metrics.pull.port": metrics_port}
    server = _start(lab, installed, source, addresses) if installed else _start_peer(lab, source, "tcp", port)
    delivered: list[rows.Row] = []
    warm = (0, 0.0)
    deadline = time.monotonic() + debezium.LIMIT_SECONDS
    with contextlib.closing(until(lambda: _connect(server, port), "Canal to accept a client")) as client:
        while len(delivered) < len(expected) and time.monotonic() < deadline:
            if not (batch := client.batch()):
                time.sleep(0.02)
            delivered.extend(rows_in(batch))
            if len(delivered) <= len(expected) * debezium.WARM_UP:
                warm = (len(delivered), usage.cpu_seconds(server.pid))
    seconds = usage.cpu_seconds(server.pid) - warm[1]
    server.kill()
    for reserved in (port, metrics_port):
        ports.release(reserved)
    rows.check("Canal", delivered, expected)
    return (len(expected) - warm[0]) / seconds


def flat_rows_per_cpu_second(lab: Lab, source: Server, expected: list[rows.Row]) -> float:
    """With the flat messages of its message queue mode made and then dropped."""
    result, warm = lab.directory / "canal.rows", int(len(expected) * debezium.WARM_UP)
    server = _start_peer(lab, source, "flat", len(expected), warm, result)

    def has_finished() -> bool:
        server.check()
        return result.exists()

    until(has_finished, f"Canal to convert {len(expected)} rows", debezium.LIMIT_SECONDS)
    server.kill()
    summary, *lines = result.read_text().splitlines()
    result.unlink()
    listed = (rows.Row(table, operation[0], int(key)) for table, operation, key in map(str.split, lines))
    rows.check("Canal", listed, expected)
    count, nanoseconds = map(int, summary.split())
    return count / nanoseconds * 1e9


def _start_peer(lab: Lab, source: Server, *arguments: object) -> Process:
    login = (HOST, source.root.port, source.login.user, source.login.password, loads.FILE)
    main, words = Path(__file__).with_name("CanalPeer.java"), map(str, (*login, *arguments))
    return lab.spawn(java.command(java.canal_server(), main, *words, heap="3g", options=_JVM_OPTIONS), "canal")


def _connect(server: Process, port: int) -> Client | None:
    server.check()
    with contextlib.suppress(OSError, RuntimeError):
        return Client(port, _DESTINATION, _CLIENT_ID)
    return None


def _start(lab: Lab, installed: Path, source: Server, addresses: dict[str, int]) -> Process:
    conf = lab.directory / "canal-conf"
    shutil.rmtree(conf, ignore_errors=True)
    # Only what it cannot run without: the installed settings may name real servers.
    shutil.copytree(installed / "conf/spring", conf / "spring")
    (conf / _DESTINATION).mkdir()
    (conf / "logback.xml").write_text(_LOGGING)
    server = {
        **addresses,
        "canal.ip": HOST,
        "canal.register.ip": HOST,
        "canal.zkServers": "",
        "canal.serverMode": "tcp",
        "canal.destinations": _DESTINATION,
        "canal.conf.dir": conf,
        "canal.auto.scan": "false",
        "canal.instance.global.mode": "spring",
        "canal.instance.global.lazy": "false",
        "canal.instance.global.spring.xml": "classpath:spring/memory-instance.xml",
    }
    instance = {
        "canal.instance.master.address": f"{HOST}:{source.root.port}",
        "canal.instance.master.journal.name": loads.FILE,
        "canal.instance.master.position": 4,
        "canal.instance.dbUsername": source.login.user,
        "canal.instance.dbPassword": source.login.password,
        "canal.instance.tsdb.enable": "false",
    }
    for path, settings in (
        (conf / "canal.properties", server),
        (conf / _DESTINATION / "instance.properties", instance),
    ):
        path.write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    options = [*_JVM_OPTIONS, f"-Xbootclasspath/a:{conf}", f"-Dcanal.conf={conf / 'canal.properties'}"]
    main = "com.alibaba.otter.canal.deployer.CanalLauncher"
    return lab.spawn(java.command(installed / "lib", main, heap="3g", options=options), "canal")
