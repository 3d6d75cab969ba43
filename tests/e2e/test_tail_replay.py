"""Changes from real servers, replayed in every format, against SELECT."""

import json
import os
import random
import re

import pytest

from e2e import changes
from e2e.changes import CORPUS
from e2e.random_rows import Types, literal
from e2e.replay import Recorder
from harness.matrix import matrix
from harness.programs import MARIADB, VERSIONS

SEED = int(os.environ.get("BINRELAY_TEST_SEED", "1"))
STEPS = int(os.environ.get("BINRELAY_TEST_STEPS", "80"))

SERVERS = {"m57": "5.7", "m80": "8.0", "m84": "8.4", "m96": "9.6", "maria": MARIADB}
HAZARDS = {"8.4": "mysql-8.4.jsonl", "9.6": "mysql-9.6.jsonl", MARIADB: "mariadb-10.11.jsonl"}
# Their changes are not in the log as rows. The recordings cover what is.
NOT_IN_ROWS = ("cascade", "statement-format")


@pytest.fixture
def driver():
    """Reading files uses neither."""
    return "io_uring"


def reports():
    for path in sorted((CORPUS / "reports").glob("*.sql")):
        names = re.search(r"-- servers: (.*)", path.read_text())[1].split()
        for name in names:
            marks = () if name == names[0] else pytest.mark.full
            yield pytest.param(path, SERVERS[name], id=f"{path.stem}-{SERVERS[name]}", marks=marks)


def hazards():
    for version, file in HAZARDS.items():
        for case in map(json.loads, (CORPUS / "hazards" / file).read_bytes().splitlines()):
            if case["case"] not in NOT_IN_ROWS:
                # The others are in the recording of Canal.
                marks = pytest.mark.full if version == "8.4" and case["stream_continues"] else ()
                yield pytest.param(case["sql"], version, id=f"{case['case']}-{version}", marks=marks)


def replay(server, statements):
    recorder = Recorder(server)
    for statement in filter(str.strip, statements):
        recorder.run(statement)
    assert recorder.check() > 0


@pytest.mark.parametrize(("path", "version"), list(reports()))
def test_report(lab, path, version):
    text = path.read_text()
    words = re.search(r"-- options: (.*)|$", text)[1] or ""
    options = dict(word.removeprefix("--").split("=") for word in words.split())
    replay(lab.server(version, options=options), text.split(";\n"))


@pytest.mark.parametrize(("sql", "version"), list(hazards()))
def test_hazard(lab, sql, version):
    server = lab.server(version, gtids="gtid_next" in sql, shared="global" not in sql)
    replay(server, ["CREATE DATABASE h", "USE h", *sql.split(";")])


@matrix([], case=["types", "ddl", "transactions"], version=VERSIONS)
def test_recorded_case(lab, case, version):
    replay(lab.server(version), (CORPUS / case / "case.sql").read_text().split(";\n"))


class Workload:
    """Random rows in two tables whose columns keep changing."""

    def __init__(self, chance, server):
        self.chance, self.types, self.server = chance, Types(chance, server.is_mariadb), server
        self.names = (f"c{number}" for number in range(10**6))
        self.ids = iter(range(1, 10**6))
        self.tables = {table: {next(self.names): self.types.pick() for _ in range(10)} for table in ("a", "b")}

    def opening(self):
        yield "CREATE DATABASE r CHARACTER SET utf8mb4; USE r; SET sql_mode = ''"
        for table, columns in self.tables.items():
            declared = ", ".join(f"{name} {it.declaration}" for name, it in columns.items())
            yield f"CREATE TABLE {table} (id INT PRIMARY KEY, {declared})"

    def step(self):
        roll = self.chance.random()
        if roll < 0.15:
            return self.alter(self.chance.choice("ab"))
        if roll < 0.25:
            return self.setting()
        first, second, third = (self.change(self.chance.choice("ab")) for _ in range(3))
        prepared = f"XA START 'x'; {first}; {second}; XA END 'x'; XA PREPARE 'x'"
        return self.chance.choice(
            [
                first,
                f"BEGIN; {first}; {second}; COMMIT",
                f"BEGIN; {first}; SAVEPOINT s; {second}; ROLLBACK TO s; {third}; COMMIT",
                f"{prepared}; XA {self.chance.choice(['COMMIT', 'ROLLBACK'])} 'x'",
            ]
        )

    def setting(self):
        settings = [f"binlog_row_image = {self.chance.choice(['FULL', 'FULL', 'NOBLOB', 'MINIMAL'])}"]
        if self.server.version not in ("5.7", MARIADB):
            settings.append(f"binlog_transaction_compression = {self.chance.randrange(2)}")
            # Without the whole before image, edits to a document cannot be replayed.
            settings.append(f"binlog_row_value_options = '{'PARTIAL_JSON' * settings[0].endswith('FULL')}'")
        return "SET " + ", ".join(settings)

    def alter(self, table):
        columns, name = self.tables[table], next(self.names)
        old = self.chance.choice(list(columns))
        if self.chance.random() < 0.3:
            columns[name] = columns.pop(old)
            return f"ALTER TABLE {table} CHANGE {old} {name} {columns[name].declaration} FIRST"
        del columns[old]
        place, columns[name] = self.chance.choice(list(columns)), self.types.pick()
        return f"ALTER TABLE {table} DROP {old}, ADD {name} {columns[name].declaration} AFTER {place}"

    def value(self, column):
        return "NULL" if self.chance.random() < 0.1 else column.value()

    def change(self, table):
        columns, roll = self.tables[table], self.chance.random()
        if roll < 0.45:
            rows = (f"({next(self.ids)}, {', '.join(map(self.value, columns.values()))})" for _ in range(3))
            return f"INSERT INTO {table} (id, {', '.join(columns)}) VALUES {', '.join(rows)}"
        which = f"WHERE id % 3 = {self.chance.randrange(3)}"
        if roll < 0.6:
            return f"DELETE FROM {table} {which}"
        edits = [f"{name} = {self.value(columns[name])}" for name in self.chance.sample(list(columns), 2)]
        edits += [f"{name} = {self.json_edit(name)}" for name, it in columns.items() if it.declaration == "JSON"]
        return f"UPDATE {table} SET {', '.join(edits)} {which}"

    def json_edit(self, name):
        path = self.chance.choice(["$.a", '$."b c"[1]', '$."b c"[9]', "$.new", "$.a[0]", "$[0]"])
        value = f"CAST({literal(json.dumps(self.types.document(1)))} AS JSON)"
        function = self.chance.choice(["JSON_SET", "JSON_REPLACE", "JSON_REMOVE"])
        return f"{function}({name}, '{path}'{'' if function == 'JSON_REMOVE' else ', ' + value})"


@matrix(
    ["8.4-minimal", f"{MARIADB}-minimal"],
    unless=lambda version, metadata: version == "5.7" and metadata == "full",
    version=VERSIONS,
    metadata=["minimal", "full"],
)
def test_random_rows_and_ddl(lab, version, metadata):
    server = lab.server(version)
    if metadata == "full":
        server.set_global(binlog_row_metadata="FULL")
    workload = Workload(random.Random(f"{SEED} {version} {metadata}"), server)
    replay(server, [*workload.opening(), *(workload.step() for _ in range(STEPS))])


def test_mariadb_times_in_the_format_of_its_old_versions(lab):
    server = lab.server(MARIADB)
    server.set_global(mysql56_temporal_format="OFF")
    statements = ["CREATE DATABASE r; USE r"]
    for digits in range(7):
        statements += [
            f"CREATE TABLE t{digits} (t TIME({digits}), dt DATETIME({digits}), ts TIMESTAMP({digits}) NULL, n INT)",
            f"INSERT INTO t{digits} VALUES ('-838:59:58.987654', '9999-12-31 23:59:59.987654', "
            "'2038-01-19 03:14:07.987654', 1), ('-0:0:0.1', '0000-00-00', 0, 2), ('12:34:56.000001', "
            "'2024-02-29 01:02:03.000001', '1970-01-01 00:00:01.000001', 3)",
        ]
    replay(server, statements)


def test_a_system_versioned_table_shows_only_its_current_rows(lab):
    statements = """CREATE DATABASE r; USE r
        CREATE TABLE t (id INT PRIMARY KEY, a INT) WITH SYSTEM VERSIONING
        INSERT INTO t VALUES (1, 1), (2, 2), (3, 3)
        UPDATE t SET a = a + 10
        DELETE FROM t WHERE id < 3
        REPLACE INTO t VALUES (3, 30), (4, 40)
        DELETE HISTORY FROM t"""
    replay(lab.server(MARIADB), statements.splitlines())


@matrix(["8.4"], version=VERSIONS)
def test_every_character_of_every_character_set(lab, version):
    server = lab.server(version)
    charsets = "SELECT character_set_name, maxlen FROM information_schema.character_sets"
    charsets = [(name, most) for name, most in server.sql(charsets) if not re.match("utf|ucs|binary|ascii", name)]
    server.sql("CREATE DATABASE r; CREATE TABLE r.b (b BINARY(1)) ENGINE = MEMORY")
    server.sql("INSERT INTO r.b VALUES " + ", ".join(f"(X'{byte:02x}')" for byte in range(1, 256)))
    codes = [
        "SELECT b x FROM b",
        "SELECT CONCAT(a.b, b.b) FROM b a, b WHERE a.b > X'80'",
        "SELECT CONCAT(X'8F', a.b, b.b) FROM b a, b WHERE a.b > X'A0' AND b.b > X'A0'",
        "SELECT CONCAT(a.b, X'30', b.b, X'31') FROM b a, b WHERE a.b > X'80' AND b.b > X'80'",
    ]
    for name, most in charsets:
        text = f"CONVERT(x USING {name})"
        server.sql(
            "USE r; SET sql_mode = '', group_concat_max_len = 1000000;"
            f"CREATE TABLE t_{name} (v LONGTEXT CHARSET {name});"
            f"INSERT INTO t_{name} SELECT GROUP_CONCAT({text} SEPARATOR '') "
            f"FROM ({' UNION ALL '.join(codes[:most])}) c "
            f"WHERE CHAR_LENGTH({text}) = 1 AND HEX({text}) = HEX(x) "
            f"AND HEX(CONVERT({text} USING utf8mb4)) NOT IN ('3F', 'EFBFBD', '00')"
        )
    messages = changes.flat("--exclude", r"r\.b", *server.binlogs())
    for name, _ in charsets:
        [(_, row)], selected = changes.rows(messages, f"t_{name}"), server.value(f"SELECT v FROM r.t_{name}")
        assert len(selected) > 100
        assert [pair for pair in zip(row["v"], selected, strict=False) if pair[0] != pair[1]][:9] == [], name
        assert len(row["v"]) == len(selected)
