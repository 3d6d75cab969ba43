"""`binrelay import-canal` on the client adapter's files. The sinks' own tests run imported mappings."""

import subprocess
import tomllib

import pytest

from e2e import adapter
from e2e.adapter import run_import, write
from e2e.keyed import SHOP
from harness.relay import DRIVERS, binary
from harness.wait import until

APPLICATION = """
server:
  port: 8081
canal:
  conf:
    mode: tcp  # 模式
    srcDataSources:
      main:
        url: jdbc:mysql://db1:3306/shop?useUnicode=true
        username: reader
        password: "p@ss:${DB_PW}"
    canalAdapters:
    - instance: orders
      groups:
      - groupId: g1
        outerAdapters:
        - name: logger
        - name: rdb
          key: copy
          properties:
            jdbc.url: jdbc:mysql://db2:3306/report
            jdbc.username: writer
            jdbc.password: 0123
        - name: rdb
          key: oracle
          properties: {jdbc.url: "jdbc:oracle:thin:@db3:1521:XE", jdbc.password: oracle-secret}
        - name: es7
          hosts: es1:9300,es2:9300
          properties: {mode: transport, security.auth: "elastic:a:b"}
        - name: hbase
          properties: {hbase.zookeeper.quorum: "zk1,zk2"}
"""
HEAD = "dataSourceKey: main\ndestination: orders\ngroupId: g1\n"
RDB = HEAD + "outerAdapterKey: copy\ndbMapping:\n  database: shop\n"
ES = HEAD + "esMapping:\n  _index: people\n  _id: _id\n  commitBatch: 10\n"
HBASE = HEAD + "hbaseMapping:\n  database: shop\n  table: users\n  hbaseTable: ns:USERS\n"
FILES = {
    "application.yml": APPLICATION,
    "rdb/a.yml": RDB
    + "  table: users\n  targetTable: people\n  targetPk: {no: id}\n  targetColumns: {name:, mail: email}",
    "rdb/b.yml": RDB + "  table: users\n  targetDb: old\n  targetTable: users\n  mapAll: true\n  targetPk: {id: }",
    "rdb/mirror.yml": RDB + "  mirrorDb: true",
    "rdb/oracle.yml": RDB.replace("copy", "oracle") + "  table: users\n  targetTable: users",
    "es7/plain.yml": ES
    + "  sql: select u.id as _id, u.name 姓名, u.doc, u.x from users u\n  skips: [x]\n  objFields: {doc: object}",
    "es7/join.yml": ES + "  sql: select a.id as _id, a.b_id, b.name from a left join b on b.id = a.b_id",
    "es7/inner.yml": ES + "  sql: select a.id as _id, b.name from a join b on b.id = a.b_id",
    "es7/sum.yml": ES + "  sql: select concat('o', id) as _id, name from orders",
    "es7/child.yml": ES + "  sql: select id as _id, name from orders\n  relations: {family: {name: order}}",
    "hbase/users.yml": HBASE + "  rowKey: region,id\n  columns:\n    name: info:name\n    email:",
    "hbase/phoenix.yml": HBASE + "  mode: PHOENIX",
}


def loaded(directory, *arguments):
    """The configuration, which binrelay has loaded, and the warnings."""
    done = run_import(*(arguments or [directory]))
    assert done.returncode == 0, done.stderr
    config = tomllib.loads(done.stdout)
    (directory / "binrelay.toml").write_text(done.stdout)
    load = [binary(), "schema", "show", "-c", directory / "binrelay.toml", "--source", next(iter(config["source"]))]
    shown = subprocess.run(load, capture_output=True, text=True, timeout=60, check=False, env={"DB_PW": "x"})
    assert "start the relay first" in shown.stderr
    return config, done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_every_kind_of_mapping(tmp_path, encoding):
    newline = "\n" if encoding == "utf-8" else "\r\n"
    write(tmp_path, {name: text.replace("\n", newline).encode(encoding) for name, text in FILES.items()})
    config, warnings = loaded(tmp_path)
    assert config["source"] == {"adapter1": {"url": "mysql://reader:p%40ss%3A${DB_PW}@db1:3306"}}
    sinks = {name: it["sink"] for name, it in config["subscription"].items()}
    sql, users = {"type": "sql", "url": "mysql://writer:0123@db2:3306/report"}, {"table": "shop.users", "key": ["id"]}
    listed = users | {"target": "people", "only_listed_columns": True}
    lookup = {"table": "shop.b", "on": {"b_id": "id"}, "columns": {"name": "name"}}
    assert sinks == {
        "orders-copy": sql | {"mapping": [listed | {"columns": {"id": "no", "name": "name", "email": "mail"}}]},
        "orders-copy-2": sql | {"mapping": [users | {"target": "old.users"}]},
        "orders-copy-3": {"type": "sql", "url": "mysql://writer:0123@db2:3306", "mirror": True},
        "orders-es7": {
            "type": "elasticsearch",
            "url": ["http://es1:9200", "http://es2:9200"],
            "user": "elastic",
            "password": "a:b",
            "mapping": [
                listed
                | {"table": "shop.orders", "columns": {"name": "name"}, "join": {"field": "family", "name": "order"}},
                listed | {"table": "shop.a", "columns": {"b_id": "b_id"}, "lookup": [lookup]},
                listed | {"columns": {"name": "姓名", "doc": "doc"}, "json_columns": ["doc"]},
            ],
        },
        "orders-hbase": {
            "type": "hbase",
            "url": "http://zk1:8080",
            "mapping": [
                users
                | {"target": "ns:USERS", "key": ["region", "id"], "columns": {"name": "info:NAME"}}
                | {"family": "CF", "encoding": "string", "upper_case": True}
            ],
        },
    }
    assert config["subscription"]["orders-copy"]["tables"] == ["shop.users"]
    assert config["subscription"]["orders-es7"]["tables"] == ["shop.orders", "shop.a", "shop.users", "shop.b"]
    assert config["subscription"]["orders-copy-3"]["include"] == [r"shop\..*"]
    for words in [
        "inner.yml: it is left out, since its `sql` has a join other than LEFT JOIN",
        "sum.yml: it is left out, since its `sql` has an expression",
        "phoenix.yml: it is left out",
        "oracle.yml: it is left out",
        '"oracle" of "orders" is left out',
        '"logger" of "orders" is left out',
        "transport protocol",
        "REST gateway",
        "from its present end",
        "esMapping.commitBatch",
    ]:
        assert words in warnings
    assert not any(secret in warnings for secret in ("0123", "oracle-secret", "p@ss", "a:b"))


def test_what_the_instance_excluded_stays_excluded(tmp_path):
    instance = r"""
        canal.instance.master.address=db1:3306
        canal.instance.master.journal.name=binlog.000007
        canal.instance.master.position=4
        canal.instance.filter.black.regex=shop\\.audit
        canal.instance.filter.black.field=shop.users:ssn
    """
    files = {"application.yml": APPLICATION, "hbase/users.yml": HBASE + "  excludeColumns:\n  - lat\n  - lon"}
    write(tmp_path / "adapter", files)
    write(tmp_path, {"canal.properties": "canal.destinations=orders", "orders/instance.properties": instance})
    config, _ = loaded(tmp_path, tmp_path, "--adapter", tmp_path / "adapter")
    subscription = config["subscription"]["orders-hbase"]
    del subscription["sink"]
    assert subscription == {
        "source": "main",
        "start": "binlog.000007:4",
        "tables": ["shop.users"],
        "exclude": [r"shop\.audit"],
        "exclude_columns": ["shop.users:ssn", "shop.users:lat/lon"],
    }


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"application.yml": "a:\n  password: 'secret\nb: 1"}, "is not valid YAML"),
        ({"application.yml": APPLICATION}, "has no mapping that can be carried over"),
        ({"application.yml": APPLICATION, "hbase/a.yml": HBASE.replace("main", "other")}, "--adapter"),
    ],
)
def test_errors(tmp_path, files, words):
    write(tmp_path, files)
    done = run_import(tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert "secret" not in done.stderr


@pytest.mark.parametrize("driver", DRIVERS[:1])
def test_an_imported_rdb_mapping_runs(lab):
    source, target = lab.server(), lab.server()
    source.sql(f"{SHOP}; INSERT INTO shop.t VALUES (1, 1, 'before the cursor')")
    target.sql("CREATE DATABASE report; CREATE TABLE report.people (no INT PRIMARY KEY, name TEXT)")
    properties = f"{{jdbc.url: 'jdbc:mysql://127.0.0.1:{target.port}/report', jdbc.username: root}}"
    mapping = "dbMapping: {database: shop, table: t, targetTable: people, targetPk: {no: id}, targetColumns: {name: b}}"
    relay = adapter.imported_relay(lab, source, f"{{name: rdb, properties: {properties}}}", "rdb", mapping)
    source.sql("INSERT INTO shop.t VALUES (2, 2, 'after it')")
    relay.start()
    assert until(lambda: target.sql("SELECT * FROM report.people"), "a row") == [(2, "after it")]
