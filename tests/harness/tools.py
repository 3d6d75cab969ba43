"""The programs that read from, or write to, a server or the relay."""

from pathlib import Path

from harness import process, programs
from harness.endpoint import Endpoint
from harness.ports import HOST
from harness.process import Command


def mysqlbinlog(version: str, *arguments: str | Path, remote: Endpoint | None = None) -> str:
    """The output of that version's mysqlbinlog, reading files or else from `remote`."""
    login = ["--read-from-remote-server", *remote.client_options] if remote else []
    return process.run([programs.of(version).mysqlbinlog, "--no-defaults", *login, *arguments])


def replay(version: str, script: str, server: Endpoint) -> None:
    """Runs the output of mysqlbinlog through that version's command-line client."""
    process.run([programs.of(version).client, "--no-defaults", *server.client_options], stdin=script)


def sysbench(server: Endpoint, database: str, action: str, test: str = "oltp_write_only", **options: int) -> Command:
    """The command for `action` ("prepare" or "run"). An option such as `table_size` becomes `--table-size`."""
    prefix = programs.sysbench_prefix()
    scripts = prefix / "share/sysbench"
    settings = {
        "mysql_host": HOST,
        "mysql_port": server.port,
        "mysql_user": server.user,
        "mysql_password": server.password,
        "mysql_db": database,
        **options,
    }
    return [
        # An unpacked copy would look in /usr for its scripts and its login plugins.
        "env",
        f"LUA_PATH={scripts}/?.lua;;",
        *(f"MARIADB_PLUGIN_DIR={plugins}" for plugins in prefix.glob("lib/*/libmariadb3/plugin")),
        prefix / "bin/sysbench",
        scripts / f"{test}.lua",
        *(f"--{name.replace('_', '-')}={value}" for name, value in settings.items()),
        action,
    ]
