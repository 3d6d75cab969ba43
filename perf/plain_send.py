"""Sends a file to the sockets that it inherits, each from a later offset, and prints the CPU seconds that took.

python -m perf.plain_send send|sendfile FILE DESCRIPTOR...
"""

import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PIECE_LEN = 256 << 10


def main() -> None:
    call, path, *descriptors = sys.argv[1:]
    contents = memoryview(Path(path).read_bytes())

    def send(number: int) -> None:
        start = len(contents) * number // len(descriptors)
        with socket.socket(fileno=int(descriptors[number])) as stream, Path(path).open("rb") as file:
            if call == "sendfile":
                stream.sendfile(file, start)
                return
            for at in range(start, len(contents), PIECE_LEN):
                stream.sendall(contents[at : at + PIECE_LEN])

    before = time.process_time()
    with ThreadPoolExecutor(len(descriptors)) as threads:
        list(threads.map(send, range(len(descriptors))))
    print(time.process_time() - before)


main()
