"""The harness's commands: `tests/python -m harness --help`."""

import argparse
import contextlib
import shlex
import signal
import sys

from harness import (
    hbase,
    java,
    kafka,
    monitoring,
    mysqld,
    opensearch,
    postgres,
    programs,
    pulsar,
    rabbitmq,
    redis,
    rocketmq,
    schema_registry,
)
from harness.lab import Lab


def install(*, full: bool) -> None:
    for version in programs.VERSIONS:
        mysqld.template(version)
    programs.mariadb_plugins()
    programs.sysbench_prefix()
    monitoring.promtool()
    postgres.prefix()
    kafka.jars()
    rocketmq.jars()
    hbase.jars()
    opensearch.prefix()
    java.canal_client()
    java.canal_parser()
    java.debezium()
    redis.program("redis-server")
    rabbitmq.prefix()
    schema_registry.jars()
    if full:
        pulsar.jars()


def serve(version: str, gtids: bool, options: list[str]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = {name: value or "1" for name, _, value in (option.lstrip("-").partition("=") for option in options)}
    with contextlib.suppress(KeyboardInterrupt), Lab() as lab:
        server = lab.server(version, gtids=gtids, options=settings)
        installed = programs.of(version)
        print(f"url:         {server.login.url}")
        print(f"client:      {shlex.join([str(installed.client), '--no-defaults', *server.root.client_options])}")
        print(f"mysqlbinlog: {installed.mysqlbinlog}")
        print(f"binlogs:     {server.data}")
        print(f"error log:   {server.log}")
        print("Ctrl-C or SIGTERM kills the server and deletes its files.", flush=True)
        signal.pause()


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/python -m harness", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    installer = commands.add_parser("install", help="install every server and tool in the cache")
    installer.add_argument("--full", action="store_true", help="also Pulsar")
    commands.add_parser("protoc", help="print the path of protoc, after installing it if necessary")
    server = commands.add_parser("server", help="run a throw-away server; unknown options go to it", allow_abbrev=False)
    server.add_argument("version", choices=programs.VERSIONS)
    server.add_argument("--no-gtids", action="store_true")
    arguments, options = parser.parse_known_args()
    try:
        if arguments.command == "server":
            serve(arguments.version, not arguments.no_gtids, options)
        elif arguments.command == "protoc":
            print(pulsar.protoc())
        else:
            install(full=arguments.full)
    except RuntimeError as error:
        sys.exit(str(error))


main()
