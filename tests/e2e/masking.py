"""Tables with masks and row conditions, a workload on them, and the same rules written in SQL.

Every value that must stay hidden contains "classified".
"""

import random
import threading

from harness.endpoint import execute

KEY = "the mask key"
PASSES = "tenant_id = 7 AND state <> 'draft'"
RULES = {
    "include": r"shop\..*",
    "mask_key": KEY,
    "rows": {"shop.users": PASSES, "shop.visits": "tenant_id = 7"},
    "masks": {
        "shop.users": {"Email": "hash", "phone": "null", "card": "last:4", "name": "text:hiddén", "profile": "text:{}"},
        "shop.visits": {"place": "first:3"},
        "shop.contacts": {"email": "hash", "born": "text:2000-01-01", "profile": "null"},
    },
    "exclude_columns": {"shop.users": ["ssn"], "shop.contacts": ["ssn"]},
}


def hashed(expression, digits=32):
    """HMAC-SHA256 in SQL."""
    inner, outer = (bytes(byte ^ pad for byte in KEY.encode().ljust(64, b"\0")).hex() for pad in (0x36, 0x5C))
    first = f"UNHEX(SHA2(CONCAT(X'{inner}', CAST(CONVERT({expression} USING utf8mb4) AS BINARY)), 256))"
    return f"LEFT(SHA2(CONCAT(X'{outer}', {first}), 256), {digits})"


def create(source):
    source.set_global(**{"binlog_annotate_row_events" if source.is_mariadb else "binlog_rows_query_log_events": 1})
    if source.is_mariadb:
        source.set_global(log_bin_compress=1, log_bin_compress_min_len=500)
    compressed = "COMPRESSED" if source.is_mariadb else ""
    source.sql(f"""
        CREATE DATABASE shop CHARACTER SET utf8mb4; USE shop;
        CREATE TABLE users (
            id INT PRIMARY KEY, tenant_id INT, state VARCHAR(10), email VARCHAR(80) UNIQUE,
            phone VARCHAR(30), card CHAR(30),
            name VARCHAR(40) CHARACTER SET latin1 NOT NULL, ssn VARCHAR(30), profile JSON, prefs JSON, note TEXT,
            shout VARCHAR(80) AS (UPPER(email)) STORED, whisper VARCHAR(80) AS (LOWER(email)) VIRTUAL
        );
        CREATE TABLE visits (tenant_id INT, place VARCHAR(200) {compressed} CHARACTER SET utf16, user_id INT);
        CREATE TABLE contacts (
            id INT PRIMARY KEY, email VARCHAR(255) CHARACTER SET latin1, born DATE, ssn VARCHAR(30),
            profile JSON, prefs JSON
        );
        CREATE TABLE totals (id INT PRIMARY KEY, n INT); INSERT INTO totals VALUES (1, 0);
        CREATE TRIGGER visited AFTER UPDATE ON users FOR EACH ROW BEGIN
            INSERT INTO visits VALUES (NEW.tenant_id, CONCAT('😀é ', OLD.email), NEW.id); UPDATE totals SET n = n + 1;
        END
    """)


def user(number, tenant=7, state="'live'"):
    note = "'open'" if tenant == 7 and state == "'live'" else "'classified'"
    secrets = f"'é{number}@classified', 'classified', 'classified {number}', 'classified', 'classified'"
    return (
        "INSERT INTO shop.users (id, tenant_id, state, email, phone, card, name, ssn, profile, prefs, note) VALUES "
        f"""({number}, {tenant}, {state}, {secrets}, '{{"a": "classified", "n": 1000}}', '{{"n": 1000}}', {note})"""
    )


def expected(source):
    users = (
        f"id, tenant_id, state, {hashed('email')}, NULL, RIGHT(card, 4), 'hiddén', NULL, "
        f"IF(profile IS NULL, NULL, '{{}}'), "
        "prefs, note"
    )
    contacts = f"id, {hashed('email')}, IF(born IS NULL, NULL, '2000-01-01'), NULL, NULL, prefs"
    return _select(
        source,
        users=f"{users} FROM shop.users WHERE {PASSES}",
        visits="tenant_id, LEFT(place, 3), user_id FROM shop.visits WHERE tenant_id = 7",
        contacts=f"{contacts} FROM shop.contacts",
        totals="* FROM shop.totals",
    )


def found(copy):
    return _select(
        copy,
        users="id, tenant_id, state, email, phone, card, name, ssn, profile, prefs, note FROM shop.users",
        visits="tenant_id, place, user_id FROM shop.visits",
        contacts="id, email, CAST(born AS CHAR), ssn, profile, prefs FROM shop.contacts",
        totals="* FROM shop.totals",
    )


def _select(server, **queries):
    return {name: sorted(server.sql(f"SELECT {query}"), key=repr) for name, query in queries.items()}


def assert_hidden(data):
    for encoding in ("utf-8", "utf-16-be"):
        at = data.lower().find("classified".encode(encoding))
        assert at < 0, f"leaked: {data[max(at - 100, 0) : at + 100]}"


class Writer(threading.Thread):
    """Runs random statements until the `with` ends."""

    def __init__(self, source):
        super().__init__()
        self.source, self.dice, self.count = source, random.Random(1), 0
        self._ended, self._error = threading.Event(), None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self.join()
        if self._error:
            raise self._error

    def run(self):
        try:
            with self.source.root.connect() as session:
                execute(session, "USE shop")
                while not self._ended.wait(0.01):
                    execute(session, self._step())
                    self.count += 1
        except Exception as error:
            self._error = error

    def _step(self):
        dice, number = self.dice, self.count
        settings = "binlog_row_image = FULL"
        if self.source.version not in ("5.7", "mariadb"):
            settings += f", binlog_transaction_compression = {dice.randrange(2)}"
            settings += f", binlog_row_value_options = '{dice.choice(['', 'PARTIAL_JSON'])}'"
        some, state = f"id % 5 = {dice.randrange(5)}", dice.choice(["'live'", "'live'", "'DRAFT'", "NULL"])
        note = f"note = IF({PASSES}, 'open', 'classified')"
        edits = f"profile = JSON_SET(profile, '$.a', 'Classified', '$.n', {number})"
        edits += f", prefs = JSON_SET(prefs, '$.n', {number})"
        documents = """'{"a": "classified"}', '{"n": 1000}'"""
        contact = f"({number}, 'é{number}@classified', '1970-02-03', 'classified', {documents})"
        on_contacts = [
            f"INSERT INTO contacts (id, email, born, ssn, profile, prefs) VALUES {contact}",
            f"UPDATE contacts SET {edits} WHERE {some}",
            f"UPDATE contacts SET ssn = 'classified {number}' WHERE {some}",
            f"UPDATE contacts SET email = CONCAT('classified', id, {number}), born = NULL WHERE {some} LIMIT 3",
            f"DELETE FROM contacts WHERE {some} LIMIT 1",
        ]
        if dice.random() < 0.3:
            image = dice.choice(["FULL", "MINIMAL", "NOBLOB"])
            return f"SET {settings.replace('FULL', image)}; {dice.choice(on_contacts[:1] + on_contacts)}"
        statements = [
            *[user(number, dice.choice([7, 7, 8]), state)] * 4,
            f"UPDATE users SET tenant_id = 7 + (id + {number}) % 3 DIV 2, {edits}, {note} WHERE {some} LIMIT 12",
            f"UPDATE users SET state = {state}, {note} WHERE {some} LIMIT 4",
            f"UPDATE users SET email = CONCAT('classified', id, '.', {number}) WHERE {some} LIMIT 2",
            f"UPDATE visits, contacts SET tenant_id = 15 - tenant_id, contacts.ssn = 'classified' "
            f"WHERE user_id = id AND {some}",
            "UPDATE totals SET n = n + (SELECT COUNT(*) FROM shop.users WHERE name = 'classified')",
            f"DELETE FROM users WHERE {some} LIMIT 1",
            f"DELETE FROM visits WHERE user_{some}",
        ]
        if dice.random() < 0.04:
            return f"ALTER TABLE {dice.choice(['users', 'contacts'])} ADD COLUMN extra{number} INT AFTER id"
        first, second = dice.choice(statements), dice.choice(statements[4:])
        return f"SET {settings}; BEGIN; {first}; {second}; COMMIT"
