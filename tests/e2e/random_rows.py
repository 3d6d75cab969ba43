"""Random columns and values, biased towards the edges of each type."""

import json
import struct
from collections.abc import Callable
from typing import NamedTuple

_TEXT = {
    "utf8mb4": "ab é界😀\"\\'\n\t\0\x7f/",
    "latin1": 'ab é€ÿ"\\',
    "gbk": "ab 订单乗",
    "sjis": "ab 表ｱ〜",
    "utf16": "ab 界😀",
    "utf32": "a😀",
    "ucs2": "aЖ †",
    "cp1251": "aЖюя",
}
_INTEGER_BITS = {"TINYINT": 8, "SMALLINT": 16, "MEDIUMINT": 24, "INT": 32, "BIGINT": 64}


class Type(NamedTuple):
    declaration: str
    value: Callable[[], str]


def literal(text):
    return f"_utf8mb4 X'{text.encode().hex()}'"


class Types:
    def __init__(self, chance, mariadb):
        self._chance = chance
        self._makers = [self._integer, self._decimal, self._real, self._bit, self._labels, self._text, self._text]
        self._makers += [self._bytes, self._time, self._datetime, self._timestamp, self._small]
        self._makers += [self._mariadb] if mariadb else [self._json, self._json]

    def pick(self):
        return self._chance.choice(self._makers)()

    def _between(self, low, high):
        near_zero = max(low, min(high, self._chance.randint(-9, 9) * 10 ** self._chance.randrange(len(str(high)))))
        return self._chance.choice([low, high, near_zero, self._chance.randint(low, high)])

    def _integer(self):
        name, bits = self._chance.choice(list(_INTEGER_BITS.items()))
        if self._chance.random() < 0.5:
            return Type(f"{name} UNSIGNED", lambda: str(self._between(0, 2**bits - 1)))
        return Type(name, lambda: str(self._between(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)))

    def _decimal(self):
        precision = self._chance.randint(1, 65)
        scale, most = self._chance.randint(0, min(30, precision)), 10**precision - 1
        return Type(f"DECIMAL({precision},{scale})", lambda: f"'{self._between(-most, most)}e-{scale}'")

    def _double(self, limit=307):
        exponent = self._chance.choice([0, 3, 7, -4, self._chance.randint(-limit, limit)])
        return float(f"{round(self._chance.uniform(-9, 9), self._chance.randint(0, 17))}e{exponent}")

    def _real(self):
        name, limit = self._chance.choice([("FLOAT", 37), ("DOUBLE", 307)])
        return Type(name, lambda: f"{self._double(limit):.17e}")

    def _bit(self):
        bits = self._chance.randint(1, 64)
        return Type(f"BIT({bits})", lambda: str(self._between(0, 2**bits - 1)))

    def _labels(self):
        name, count = self._chance.choice([("ENUM", 3), ("ENUM", 300), ("SET", 3), ("SET", 20), ("SET", 64)])
        labels = [f'é"{index}' for index in range(count)]

        def value():
            chosen = self._chance.sample(labels, 1 if name == "ENUM" else self._between(0, count))
            return literal(",".join(chosen))

        return Type(f"{name}({','.join(map(repr, labels))}) CHARACTER SET utf8mb4", value)

    def _string(self, most, charset="utf8mb4"):
        return "".join(self._chance.choices(_TEXT[charset], k=self._between(0, most)))

    def _text(self):
        charset, length = self._chance.choice(list(_TEXT)), self._chance.choice([1, 20, 63, 64, 255])
        name = self._chance.choice([f"CHAR({length})", f"VARCHAR({length})", "TEXT", "MEDIUMTEXT", "LONGTEXT"])
        return Type(f"{name} CHARACTER SET {charset}", lambda: literal(self._string(length, charset)))

    def _bytes(self):
        length = self._chance.choice([1, 4, 255])
        name = self._chance.choice([f"BINARY({length})", f"VARBINARY({length + 1})", "TINYBLOB", "BLOB", "LONGBLOB"])
        return Type(name, lambda: f"X'{bytes(self._chance.choices(range(256), k=self._between(0, length))).hex()}'")

    def _fraction(self, digits):
        return f".{self._between(0, 10**digits - 1):0{digits}}" if digits else ""

    def _clock(self, hours, digits):
        minutes = f"{self._between(0, 59):02}:{self._between(0, 59):02}"
        return f"{self._between(0, hours):02}:{minutes}{self._fraction(digits)}"

    def _date(self, first=1, last=9999):
        return f"{self._between(first, last):04}-{self._between(1, 12):02}-{self._between(1, 28):02}"

    def _time(self):
        digits = self._chance.randint(0, 6)
        return Type(f"TIME({digits})", lambda: f"'{self._chance.choice(['', '-'])}{self._clock(837, digits)}'")

    def _datetime(self):
        digits = self._chance.randint(0, 6)
        days = (self._date, self._date, lambda: "2024-00-00")
        return Type(f"DATETIME({digits})", lambda: f"'{self._chance.choice(days)()} {self._clock(23, digits)}'")

    def _timestamp(self):
        digits = self._chance.randint(0, 6)
        values = (lambda: f"'{self._date(1971, 2037)} {self._clock(23, digits)}'", lambda: "0")
        return Type(f"TIMESTAMP({digits}) NULL", lambda: self._chance.choices(values, [5, 1])[0]())

    def _small(self):
        return self._chance.choice(
            [
                Type("DATE", lambda: self._chance.choice([f"'{self._date()}'", "0"])),
                Type("YEAR", lambda: str(self._chance.choice([0, self._between(1901, 2155)]))),
                Type("BOOLEAN", lambda: str(self._between(-1, 5))),
                Type("POINT", lambda: f"POINT({self._double(9)}, {self._double(9)})"),
            ]
        )

    def document(self, depth=3):
        containers = [
            lambda: [self.document(depth - 1) for _ in range(self._chance.randrange(4))],
            lambda: {self._string(3): self.document(depth - 1) for _ in range(self._chance.randrange(4))},
        ]
        scalars = [
            lambda: self._chance.choice([None, True, False]),
            lambda: self._between(-(2**63), 2**64 - 1) >> self._chance.choice([0, 32, 48]),
            lambda: self._double(15),
            lambda: self._string(self._chance.choice([5, 200])),
        ]
        return self._chance.choice(scalars + containers * depth)()

    def _json(self):
        def value():
            document = {"a": self.document(), "b c": [1, "two", self.document()], "pad": "x" * 300}
            text = literal(json.dumps(self._chance.choice([document, document, self.document()])))
            embedded = ("19.90", "-0.5", "DATE '2024-02-29'", "TIME '-1:2:3.5'", "NOW(3)", "REPEAT(X'CAFE', 40)")
            return self._chance.choice([text, text, f"JSON_ARRAY({self._chance.choice(embedded)})"])

        return Type("JSON", value)

    def _mariadb(self):
        def words(count):
            chosen = [self._chance.choice([0, 0, 0xFFFF, self._chance.randrange(0x10000)]) for _ in range(count)]
            return f"X'{struct.pack(f'>{count}H', *chosen).hex()}'"

        return self._chance.choice(
            [
                Type("UUID", lambda: self._chance.choice(["UUID()", "'a1a2a3a4-b1b2-4c1c-9d1d-e1e2e3e40000'"])),
                Type("INET6", lambda: self._chance.choice([words(8), "'::ffff:1.2.3.4'", "'::1.2.3.4'", "'::1'"])),
                Type("INET4", lambda: words(2)),
                Type("TEXT COMPRESSED", lambda: literal(self._string(400))),
                Type("VARBINARY(255) COMPRESSED", lambda: f"REPEAT(X'00FF', {self._between(0, 127)})"),
            ]
        )
