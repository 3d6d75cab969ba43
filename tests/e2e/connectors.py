"""Debezium connectors: their settings, running the real one, and importing them."""

import base64
import json
import re
import subprocess
import tomllib
from pathlib import Path

from harness import java
from harness.ports import HOST
from harness.relay import binary
from harness.wait import until

JSON_CONVERTER = "org.apache.kafka.connect.json.JsonConverter"


def connector(login, brokers, prefix, settings=None):
    return {
        "name": prefix,
        "connector.class": "io.debezium.connector.mysql.MySqlConnector",
        "topic.prefix": prefix,
        "database.hostname": HOST,
        "database.port": login.port,
        "database.user": login.user,
        "database.password": login.password,
        "snapshot.mode": "no_data",
        "include.schema.changes": "false",
        "schema.history.internal.kafka.bootstrap.servers": brokers,
        "key.converter": JSON_CONVERTER,
        "value.converter": JSON_CONVERTER,
        "value.converter.replace.null.with.default": "false",
        **(settings or {}),
    }


def run_import(directory, settings, offsets=None):
    """`settings` and `offsets` are the contents of files, or what to write there as JSON."""

    def file(name, contents):
        (directory / name).write_bytes(contents if isinstance(contents, bytes) else json.dumps(contents).encode())
        return directory / name

    command = [binary(), "import-debezium", file("connector.json", settings)]
    command += ["--offsets", file("offsets.json", offsets)] if offsets else []
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def imported(directory, settings, offsets=None):
    """The configuration, and the warnings."""
    done = run_import(directory, settings, offsets)
    assert done.returncode == 0, done.stderr
    return tomllib.loads(done.stdout), done.stderr


class Recorder:
    """The real Debezium, with an engine for each connector. They are all streaming once it is made."""

    def __init__(self, lab, connectors):
        self._directory = lab.directory
        for number, settings in enumerate(connectors):
            file = lab.directory / settings["name"]
            embedded = {
                "database.server.id": 5400 + number,
                "snapshot.locking.mode": "none",
                "offset.storage.file.filename": f"{file}.offsets",
                "offset.flush.interval.ms": 0,
                "poll.interval.ms": 100,
                "record.processing.threads": 1,
                "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
                "schema.history.internal.file.filename": f"{file}.history",
                "errors.max.retries": 0,
            }
            lines = "".join(f"{key}={value}\n" for key, value in (settings | embedded).items())
            file.write_text(lines.replace("\\", "\\\\"))
        files = [lab.directory / it["name"] for it in connectors]
        program = Path(__file__).parent / "java/DebeziumRecorder.java"
        self.process = lab.spawn(java.command(java.debezium(), program, *files, heap="512m"), "debezium")
        log = lab.directory / "debezium.log"
        self._wait(lambda: log.read_text().count("Connected to binlog") >= len(files), "Debezium to stream")

    def records(self, name, last):
        """Each record's topic, key, value and headers, once the bytes `last` are in a value."""

        def decoded(text):
            return None if text is None else base64.b64decode(text)

        def read():
            lines = (self._directory / f"{name}.records").read_text().split("\n")[:-1]
            found = [
                (topic, decoded(key), decoded(value), tuple((name, decoded(it)) for name, it in headers))
                for topic, key, value, headers in map(json.loads, lines)
            ]
            return any(last in (it[2] or b"") for it in found) and found

        return self._wait(read, f"the last record of {name}")

    def offset(self, name, is_final):
        """The key and the value that the engine has stored, which are those of Connect's offsets topic."""

        def read():
            file = self._directory / f"{name}.offsets"
            found = re.search(rb'(\["[ -~]*\}\]).*?(\{"[ -~]*\})', file.read_bytes(), re.S) if file.exists() else None
            return found and is_final(json.loads(found[2])) and found.groups()

        return self._wait(read, f"the offset of {name}")

    def _wait(self, condition, what):
        return until(lambda: self.process.check() or condition(), what, timeout=240)
