"""gRPC clients that stop halfway, as no library's client will."""

import socket
import struct

DATA, HEADERS, RESET, SETTINGS, PING, GO_AWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
ACK, END_STREAM, END_HEADERS = 1, 1, 4
INITIAL_WINDOW_SETTING, DEFAULT_WINDOW, FRAME_BYTES = 4, 65535, 16384
CALL = {
    ":method": "POST",
    ":scheme": "http",
    ":path": "/inference.GRPCInferenceService/ModelInfer",
    ":authority": "localhost",
    "content-type": "application/grpc",
    "te": "trailers",
}


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def _preface() -> bytes:
    return b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(SETTINGS, 0, 0)


def _headers(stream: int) -> bytes:
    block = "".join(f"\0{len(key):c}{key}{len(text):c}{text}" for key, text in CALL.items())
    return _frame(HEADERS, END_HEADERS, stream, block.encode())


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (piece := connection.recv(size - len(data))):
            raise ConnectionResetError
        data += piece
    return data


def send_all_but_the_end(connection: socket.socket, size: int) -> int:
    """Announces a message of `size` bytes, and gives how many of them the server let it send."""
    prefix = struct.pack(">BI", 0, size)
    # HTTP/2's flow control, for the connection and for the one stream.
    windows, initial, sent = [DEFAULT_WINDOW - len(prefix)] * 2, DEFAULT_WINDOW, 0
    try:
        connection.sendall(_preface() + _headers(1) + _frame(DATA, 0, 1, prefix))
        while sent < size - 1:
            if (count := min(FRAME_BYTES, size - 1 - sent, *windows)) > 0:
                connection.sendall(_frame(DATA, 0, 1, bytes(count)))
                windows, sent = [window - count for window in windows], sent + count
                continue
            length, kind, flags, stream = struct.unpack(">3sBBI", _receive(connection, 9))
            payload = _receive(connection, int.from_bytes(length))
            if kind in (HEADERS, RESET, GO_AWAY):
                break
            if kind == WINDOW_UPDATE:
                windows[stream] += int.from_bytes(payload)
            elif kind == PING and not flags & ACK:
                connection.sendall(_frame(PING, ACK, 0, payload))
            elif kind == SETTINGS and not flags & ACK:
                new = dict(struct.iter_unpack(">HI", payload)).get(INITIAL_WINDOW_SETTING, initial)
                windows[1], initial = windows[1] + new - initial, new
                connection.sendall(_frame(SETTINGS, ACK, 0))
    except (TimeoutError, ConnectionError):
        pass
    return sent


def send_and_never_read(connection: socket.socket, message: bytes, calls: int) -> None:
    """Makes that many calls with a short message, and opens no window for their replies."""
    data = struct.pack(">BI", 0, len(message)) + message
    streams = range(1, 2 * calls, 2)
    frames = [_headers(stream) + _frame(DATA, END_STREAM, stream, data) for stream in streams]
    connection.sendall(_preface() + _frame(SETTINGS, ACK, 0) + b"".join(frames))
