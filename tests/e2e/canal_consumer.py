"""The usual loop around canal-python. Arguments: host, port, destination, password, filter, client id, pause."""

import sys
import time

from canal.client import Client
from canal.protocol import EntryProtocol_pb2 as entries

host, port, destination, password, patterns, client_id, pause = sys.argv[1:]
while True:
    client = Client()
    try:
        client.connect(host, int(port))
        client.check_valid(destination.encode(), password.encode())
        client.subscribe(client_id.encode(), destination.encode(), patterns.encode())
        while True:
            message = client.get_without_ack(2)
            for entry in message["entries"]:
                if entry.entryType == entries.ROWDATA:
                    table = f"{entry.header.schemaName}.{entry.header.tableName}"
                    for row in entries.RowChange.FromString(entry.storeValue).rowDatas:
                        print("row", table, *(column.value for column in row.afterColumns), flush=True)
            client.ack(message["id"])
            time.sleep(float(pause))
    except Exception as error:  # It raises nothing narrower.
        print("failed:", error, flush=True)
        client.disconnect()
        time.sleep(0.1)
