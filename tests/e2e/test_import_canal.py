"""`binrelay import-canal`, judged by the relay and by clients that carry on."""

import json
import subprocess
import tomllib

import pytest

from e2e.canal_wire import insert, password_hash, source_with_tables, subscribed, transaction
from harness.relay import binary

ADDRESS = "canal.instance.master.address=db1:3306\ncanal.instance.dbUsername=u\n"


def meta(*clients, address="db1", port=3306):
    """`meta.dat` for clients that are each an id, a filter and fields of a position."""

    def client(client_id, patterns, position):
        identity = {"slaveId": -1, "sourceAddress": {"address": address, "port": port}}
        cursor = {"identity": identity, "postion": {"gtid": "", "included": False, **position}}
        return {"clientIdentity": {"clientId": client_id, "destination": "x", "filter": patterns}, "cursor": cursor}

    return json.dumps({"clientDatas": [client(*it) for it in clients], "destination": "x"})


def run_import(directory, files):
    for name, contents in files.items():
        path = directory / (f"{name}/instance.properties" if "." not in name else name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return subprocess.run(
        [binary(), "import-canal", directory], capture_output=True, text=True, timeout=60, check=False
    )


def imported(directory, files):
    """The configuration, which binrelay has loaded, and the warnings."""
    done = run_import(directory, files)
    assert done.returncode == 0, done.stderr
    (directory / "binrelay.toml").write_text(done.stdout)
    load = [binary(), "schema", "show", "-c", directory / "binrelay.toml", "--source", "main"]
    loaded = subprocess.run(load, capture_output=True, text=True, timeout=60, check=False, env={"DB_PW": "x"})
    assert "start the relay first" in loaded.stderr
    return tomllib.loads(done.stdout), done.stderr


@pytest.mark.parametrize("mode", ["position", "gtid"])
def test_clients_carry_on_where_canal_stopped(lab, mode):
    source = source_with_tables(lab)
    source.rotate()
    places = []
    for key in (1, 2, 3):
        insert(source, key)
        insert(source, key, table="hr.t")
        file = source.position().file
        end = [offset for _, offset, kind, *_ in source.sql(f"SHOW BINLOG EVENTS IN '{file}'") if kind == "Xid"][-1]
        places.append({"journalName": file, "position": end, "gtid": source.gtids() if mode == "gtid" else ""})
        source.rotate()
    instance = f"""
        canal.instance.master.address = 127.0.0.1:{source.port}
        canal.instance.dbUsername = {source.login.user}
        canal.instance.dbPassword = {source.login.password}
        canal.instance.gtidon = {mode == "gtid"}
        canal.instance.filter.regex = hr\\\\..*
    """
    origin = {"address": "localhost", "port": source.port}
    files = {
        "canal.properties": f"canal.destinations=a,b\ncanal.user=canal\ncanal.passwd={password_hash('pw')}",
        "a": instance,
        "a/meta.dat": meta((1001, r"shop\..*", places[1]), (1002, "", places[2]), **origin),
        "b": instance,
        "b/meta.dat": meta((1001, "", places[0]), **origin),
    }
    config, _ = imported(lab.directory / "conf", files)
    assert config.pop("listen") == {"canal": "0.0.0.0:11111"}
    for table in config["subscription"].values():
        table["password"] = None
    relay = lab.idle_relay(config)
    relay.start(wait=False)
    relay.wait_for_log("following")
    insert(source, 4)
    login = {"user": "canal", "password": "pw"}
    assert subscribed(relay, "a", 1001, **login).take(6) == transaction("shop.t:3") + transaction("shop.t:4")
    assert subscribed(relay, "a", 1002, **login).take(3) == transaction("shop.t:4")
    assert subscribed(relay, "b", 1001, **login).take(6) == transaction("hr.t:2") + transaction("hr.t:3")
    assert list(config["source"]) == ["main"]
    assert relay.binlogs()[0].name >= "binlog.000002"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "gbk", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    lines = [
        "# 订单库",
        "canal.instance.master.address : db1:3306  ",
        "canal.instance.dbUsername   re\\u0070l",
        "canal.instance.dbPassword=p@ss:w${ord ",
        "canal.instance.filter.regex=商店\\\\..*,\\",
        "    crm\\\\.\\u4eba, hr\\\\.a|hr\\\\.ab",
        "canal.instance.filter.black.field=crm.人:ssn/phone",
        "canal.instance.filter.dml.delete=true",
        "canal.instance.master.timestamp=1798167435000",
        "canal.instance.made.up=hunter2",
    ]
    shared = "canal.auto.scan=true\ncanal.zkServers=zk:2181\ncanal.instance.filter.query.ddl=true"
    config, warnings = imported(
        tmp_path, {"canal.properties": shared, "a.b/instance.properties": "\r\n".join(lines).encode(encoding)}
    )
    start = "2026-12-25T02:57:15Z"
    assert config == {
        "listen": {"canal": "127.0.0.1:11111"},
        "cluster": {"zookeeper": "zk:2181"},
        "source": {"main": {"url": "mysql://repl:p%40ss%3Aw%24%7Bord%20@db1:3306", "start": start}},
        "subscription": {
            "a.b": {
                "source": "main",
                "include": [r"商店\..*", r"crm\.人", r"hr\.a|hr\.ab"],
                "exclude_columns": "crm.人:ssn/phone",
                "skip": ["ddl", "delete"],
                "start": start,
            }
        },
    }
    for expected in ("`advertise`", "canal.instance.made.up", "has a space", "has `|`", "without a password"):
        assert expected in warnings
    assert "hunter2" not in warnings
    assert "dbUsername" not in warnings


def test_servers_standbys_and_positions_on_other_servers(tmp_path):
    position = {"journalName": "binlog.000009", "position": 4, "timestamp": 1798167435000}
    files = {
        "canal.properties": "canal.destinations=a,b,c,gone",
        "a": ADDRESS + "canal.instance.master.journal.name=binlog.000007\ncanal.instance.master.position=120",
        "b": ADDRESS + "canal.instance.standby.address=db3:3306",
        "b/meta.dat": meta((1001, "", position), address="db3"),
        "c": ADDRESS.replace("db1", "db2") + "canal.instance.dbPassword=${DB_PW}",
        "unlisted": ADDRESS,
    }
    config, warnings = imported(tmp_path, files)
    assert config["source"] == {
        "main": {"url": "mysql://u:@db1:3306", "standby": ["mysql://u:@db3:3306"], "start": "earliest"},
        "source2": {"url": "mysql://u:${DB_PW}@db2:3306"},
    }
    early = "2026-12-25T02:56:15Z"
    assert config["subscription"] == {
        "a": {"source": "main", "start": "binlog.000007:120"},
        "b": {"source": "main", "start": early, "client_starts": {"1001": early}},
        "c": {"source": "source2"},
    }
    for expected in ('"gone" is left out', '"unlisted" is left out', "starts by time", "cannot be compared"):
        assert expected in warnings


def test_message_queue_settings(tmp_path):
    shared = """
        canal.destinations = a
        canal.mq.flatMessage = false
        canal.mq.database.hash = false
        kafka.bootstrap.servers = k1:9092,k2:9092
        kafka.max.request.size = 2000000
        kafka.compression.type = gzip
        kafka.retries = 0
        kafka.sasl.jaas.config = x.PlainLoginModule required username="al" password="pw";
        rocketmq.namesrv.addr = r1:9876
        rocketmq.producer.group = g
        rocketmq.tag =
    """
    routing = r"""
        canal.mq.topic=rest
        canal.mq.dynamicTopic=orders:shop\\..*
        canal.mq.partitionsNum=3
        canal.mq.dynamicTopicPartitionNum=orders:6
        canal.mq.partitionHash=.*\\..*:$pk$
    """
    common = {
        "format": "canal-protobuf",
        "topic": "rest",
        "dynamic_topic": r"orders:shop\..*",
        "partition_hash": r".*\..*:$pk$",
        "partitions": 3,
        "topic_partitions": "orders:6",
        "database_hash": False,
    }
    properties = {"compression.type": "gzip", "sasl.username": "al", "sasl.password": "pw"}
    sinks = {
        "kafka": {"brokers": "k1:9092,k2:9092", "max_message_size": "2000000 B", "properties": properties},
        "rocketMQ": {"name_servers": "r1:9876", "producer_group": "g"},
    }
    files = {"a": ADDRESS + routing, "a/meta.dat": meta((1001, "", {"journalName": "b.000002", "position": 500}))}
    for mode, own in sinks.items():
        config, warnings = imported(tmp_path, files | {"canal.properties": f"canal.serverMode={mode}{shared}"})
        sink = {"type": mode.lower(), **own, **common}
        assert config["subscription"] == {"a": {"source": "main", "start": "after b.000002:500", "sink": sink}}
        assert "kafka.retries" in warnings
    config, warnings = imported(tmp_path, files | {"canal.properties": f"canal.serverMode=activeMQ{shared}"})
    assert "sink" not in config["subscription"]["a"]
    assert "no sink for" in warnings


def test_what_cannot_be_read_is_an_error(tmp_path):
    for files, complaint in [
        ({}, "canal.properties"),
        ({"canal.properties": "canal.destinations=a"}, "has no instance"),
        ({"a": ADDRESS, "a/meta.dat": '{"clientDatas":[{'}, "meta.dat"),
        ({"a": ADDRESS + "path=C:\\users"}, "line 3"),
    ]:
        done = run_import(tmp_path, files)
        assert (done.returncode, done.stdout) == (2, "")
        assert complaint in done.stderr
