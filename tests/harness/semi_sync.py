"""Semi-synchronous replication, in each version's words."""

from harness.server import Server


def enable(source: Server) -> None:
    """Makes each commit wait for a replica's acknowledgement, for longer than any test."""
    prefix = _install(source, "source", "master")
    source.set_global(**{f"{prefix}_timeout": 600_000, f"{prefix}_enabled": 1})


def enable_on_replica(replica: Server) -> None:
    replica.set_global(**{f"{_install(replica, 'replica', 'slave')}_enabled": 1})


def status(source: Server) -> dict[str, str]:
    """By the part of each name that follows the plugin's."""
    rows = source.sql("SHOW GLOBAL STATUS LIKE 'Rpl_semi_sync_%'")
    return {name.split("_", 4)[4]: value for name, value in rows if "_slave_" not in name}


def _install(server: Server, role: str, old_role: str) -> str:
    role = old_role if server.version in ("5.7", "mariadb") else role
    if not server.is_mariadb:
        server.sql(f"INSTALL PLUGIN rpl_semi_sync_{role} SONAME 'semisync_{role}.so'")
    return f"rpl_semi_sync_{role}"
