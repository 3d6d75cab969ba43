"""`binrelay import-debezium`, with offsets that the real Debezium has stored."""

# ruff: noqa: F811

import json
import subprocess

import pytest
import tomli_w

from e2e import queues
from e2e.connectors import Recorder, connector, imported, run_import
from e2e.kafka_node import kafka, topic  # noqa: F401
from harness.endpoint import Endpoint
from harness.matrix import matrix
from harness.relay import binary

PLAIN = {"key.converter.schemas.enable": "false", "value.converter.schemas.enable": "false"}


def example(settings=None):
    return connector(Endpoint(3306, "u", "p@ss/word"), "127.0.0.1:9", "shop", settings)


def loaded(directory, settings, offsets=None, **variables):
    """The subscription and the source of a configuration that binrelay has loaded, and the warnings."""
    config, warnings = imported(directory, settings, offsets)
    (directory / "binrelay.toml").write_text(tomli_w.dumps(config))
    load = [binary(), "schema", "show", "-c", directory / "binrelay.toml", "--source", "main"]
    done = subprocess.run(load, capture_output=True, text=True, timeout=60, check=False, env=variables)
    assert "start the relay first" in done.stderr
    [subscription] = config["subscription"].values()
    return subscription, config["source"]["main"], warnings


@pytest.mark.xdist_group("debezium")
@matrix(["position"], mode=["gtid", "position"])
def test_the_sink_carries_on_where_debezium_stopped(lab, kafka, topic, mode):
    source = lab.server(gtids=mode == "gtid")
    source.sql(f"{queues.SHOP}; INSERT INTO shop.orders VALUES (1, 'before')")
    # After a row the offset is within its transaction. A heartbeat or DDL moves it to a boundary.
    beats = {"heartbeat.interval.ms": 1, "connect.keep.alive.interval.ms": 1500}
    kinds = {"row": {}, "beat": beats, "end": {"provide.transaction.metadata": "true"}}
    kinds["ddl"] = {"include.schema.changes": "true"}
    connectors = {it: connector(source.login, kafka.address, topic + it, PLAIN | own) for it, own in kinds.items()}
    debezium = Recorder(lab, connectors.values())
    source.sql("INSERT INTO shop.orders VALUES (2, 'sent')")
    last = source.position()
    source.sql("INSERT INTO shop.orders VALUES (3, 'sent'), (4, 'the end')")
    committed = source.position()

    def stored(kind, offset):
        return debezium.offset(topic + kind, lambda it: it["pos"] >= offset and it.get("row") != 1)

    offsets = {"row": stored("row", last.offset), "beat": stored("beat", committed.offset)}
    offsets["end"] = stored("end", last.offset)
    source.sql("CREATE TABLE shop.other (id INT)")
    offsets["ddl"] = stored("ddl", source.position().offset)
    debezium.process.kill()
    source.sql("INSERT INTO shop.orders VALUES (5, 'missed')")
    source.rotate()
    source.sql("INSERT INTO shop.orders VALUES (6, 'missed')")

    for kind, (key, value) in offsets.items():
        others = b'["other",{"server":"other"}]\t{"file":"binlog.000009","pos":4}\n'
        dump = b'%s\t{"file":"binlog.000001","pos":4}\n%s\t%s\n%s' % (key, key, value, others)
        rest = {"offsets": [{"partition": json.loads(key)[1], "offset": json.loads(value)}]}
        config, warnings = imported(lab.directory, {"name": topic + kind, "config": connectors[kind]}, rest)
        assert imported(lab.directory, connectors[kind], dump)[0] == config
        lab.idle_relay(config).start()
        name = f"{topic}{kind}.shop.orders"
        for last_of_partition in (5, 6):
            found = queues.wait_for_ids(kafka, name, last_of_partition, "debezium-json")
        repeats = kind in ("row", "end")
        assert ("sent again" in warnings) == repeats
        assert sorted(queues.ids(found)) == ["3", "4"] * repeats + ["5", "6"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(tmp_path, encoding):
    def file(contents):
        return json.dumps(contents, indent=2).replace("\n", "\r\n").encode(encoding)

    offsets = {"offsets": [{"partition": {"server": "shop"}, "offset": {"file": "binlog.000007", "pos": 157}}]}
    subscription, source, warnings = loaded(tmp_path, file({"name": "shop", "config": example()}), file(offsets))
    assert source == {"url": "mysql://u:p%40ss%2Fword@127.0.0.1:3306", "start": "binlog.000007:157"}
    assert (subscription["start"], warnings) == ("binlog.000007:157", "")


def test_what_has_no_equivalent_is_named(tmp_path):
    settings = {
        "snapshot.mode": "initial",
        "signal.data.collection": "shop.signals",
        "column.exclude.list": r"shop\.users\.pass.*",
        "column.mask.hash.SHA-256.with.salt.pepper": "shop.users.email",
        "value.converter.replace.null.with.default": "true",
        "transforms": "cast,flat",
        "transforms.cast.type": "org.apache.kafka.connect.transforms.Cast$Value",
        "transforms.flat.type": "io.debezium.transforms.ExtractNewRecordState",
        "transforms.flat.route.by.field": "kind",
    }
    unfinished = {"file": "binlog.000007", "pos": 157, "snapshot": "INITIAL", "snapshot_completed": False}
    subscription, source, warnings = loaded(tmp_path, example(settings), unfinished, MASK_KEY="k" * 32)
    for name in ("signal.data.collection", "pass.*", "MASK_KEY", "Cast$Value", "route.by.field", "unfinished snapshot"):
        assert name in warnings
    assert "NULL stays null" in warnings
    assert "pepper" not in warnings
    assert (subscription["snapshot"], "start" in source) == ("initial", False)


def test_avro_logins_and_secrets(tmp_path):
    jaas = 'org.apache.kafka.common.security.scram.ScramLoginModule required username="k" password="${env:KAFKA}";'
    settings = {
        "database.password": "${file:/etc/secrets.properties:db.password}",
        "database.ssl.mode": "verify_identity",
        "producer.override.security.protocol": "SASL_SSL",
        "producer.override.sasl.mechanism": "SCRAM-SHA-512",
        "producer.override.sasl.jaas.config": jaas,
    }
    for part in ("key", "value"):
        settings[f"{part}.converter"] = "io.confluent.connect.avro.AvroConverter"
        settings[f"{part}.converter.schema.registry.url"] = "http://127.0.0.1:9"
        settings[f"{part}.converter.basic.auth.user.info"] = "${file:/etc/registry:user}:hunter2"
    variables = dict.fromkeys(["SECRETS_DB_PASSWORD", "KAFKA", "REGISTRY_USER"], "x")
    subscription, source, warnings = loaded(tmp_path, example(settings), **variables)
    assert source["url"] == "mysql://u:${SECRETS_DB_PASSWORD}@127.0.0.1:3306?ssl-mode=verify-identity"
    sink = subscription["sink"]
    assert (sink["format"], sink["properties"]["sasl.password"]) == ("debezium-avro", "${KAFKA}")
    assert sink["schema_registry"] == {"url": ["http://127.0.0.1:9"], "user": "${REGISTRY_USER}", "password": "hunter2"}
    assert "hunter2" not in warnings


@pytest.mark.parametrize(
    ("settings", "offsets", "message"),
    [
        (b"name=shop", None, "give the connector's JSON"),
        (
            example({"connector.class": "io.debezium.connector.postgresql.PostgresConnector"}),
            None,
            "replaces the MySQL",
        ),
        (example(), {"offsets": []}, "no offset for the topic prefix"),
        (
            example(),
            b'["shop",{"server":"shop"}]\t{"file":"b.1","pos":4}\n["shop",{"server":"shop"}]\tnull',
            "no offset",
        ),
    ],
    ids=["properties", "postgres", "no offset", "deleted offset"],
)
def test_refusals(tmp_path, settings, offsets, message):
    done = run_import(tmp_path, settings, offsets)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
