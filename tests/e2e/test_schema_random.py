"""Random DDL on a real server, against what that server says its tables are."""

import itertools
import os
import random

import pymysql

from e2e import definitions
from e2e.random_ddl import DATABASES, Author, quote
from harness.endpoint import execute
from harness.matrix import matrix
from harness.programs import MARIADB, VERSIONS

SEED = int(os.environ.get("BINRELAY_TEST_SEED", "1"))
STEPS = int(os.environ.get("BINRELAY_TEST_STEPS", "150"))


def accepted_statements(connection, author, steps):
    """Runs random DDL, and yields each statement that the server took with the tables after it."""
    tables = {}
    while steps:
        names = {".".join(map(quote, name.split("."))): [it.name for it in tables[name]] for name in tables}
        statement = author.statement(names)
        try:
            execute(connection, statement)
        except pymysql.Error as error:
            assert connection.open, (statement, error)
            if "DROP DATABASE" not in statement:
                continue
        tables = definitions.of_server(connection)
        steps -= 1
        yield statement, tables


@matrix(["8.4"], version=VERSIONS)
def test_definitions_follow_random_ddl(lab, version):
    source = lab.server(version, gtids=False)
    author = Author(random.Random(f"{SEED} {version}"), version, version == MARIADB)
    history = []
    with source.root.connect() as connection:
        execute(connection, ";".join(f"CREATE DATABASE {name}" for name in DATABASES) + "; USE d1")
        if source.is_mariadb:
            execute(connection, "SET system_versioning_alter_history = KEEP")
        for statement, tables in accepted_statements(connection, author, STEPS):
            history.append((statement, source.position(), tables))
        # With nothing left to ask the source about, only the log can give the answers.
        execute(connection, ";".join(f"DROP DATABASE {name}" for name in DATABASES))
    relay = lab.relay(source)
    relay.wait_for(source)
    relay.stop()
    differences, before, was_wrong = [], {}, set()
    for statement, position, tables in history:
        known = definitions.of_relay(relay, position)
        wrong = {name for name in known.keys() | tables.keys() if known.get(name) != tables.get(name)}
        for name in wrong - was_wrong:
            ours, theirs = known.get(name, []), tables.get(name, [])
            first = next((pair for pair in itertools.zip_longest(ours, theirs) if pair[0] != pair[1]))
            differences.append(f"{statement}\n  {name} was {before.get(name)}\n  relay, server: {first}")
        before, was_wrong = tables, wrong
    assert not differences, "\n".join(differences)
