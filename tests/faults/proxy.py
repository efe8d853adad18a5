"""A TCP proxy on loopback that damages, holds or swallows what passes through it."""

import contextlib
import socket
import struct
import threading

DAMAGES = ("flip", "drop", "repeat", "cut")


class Proxy:
    """Relays 127.0.0.1:`port` to 127.0.0.1:`target`. `fired` counts the faults that met any bytes."""

    def __init__(self, target):
        self.target = target
        self.fired = self.accepted = 0
        self.recorded = None  # set it to a bytearray to keep what passes, both ways
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._lock = threading.Lock()
        self._armed = None
        self._swallowing = self._holding_all = False
        self._flowing = threading.Event()
        self._flowing.set()
        self._sockets = set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()
        self.heal()

    def arm(self, fault, after=0):
        """Strike once, `after` bytes from now in what the target sends. "hold" lasts until `heal`."""
        assert fault in (*DAMAGES, "hold", "swallow")
        self._armed = [fault, after]

    def swallow(self):
        """Accept connections and bytes, both ways, and deliver nothing."""
        self._swallowing = True

    def hold(self):
        """Delay all that the target sends, on every connection, until `heal`."""
        self._holding_all = True
        self._flowing.clear()

    def heal(self, then=None):
        """Let everything pass again, but for one more fault `then`, given as to `arm`."""
        self._armed, self._holding_all = then and list(then), False
        if self._swallowing:  # a network that comes back does not resume a stream with a gap in it
            self._swallowing = False
            self.reset()
        self._flowing.set()

    def reset(self):
        """Cut every connection. Returns how many there were."""
        ends = list(self._sockets)
        for end in ends:
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RDWR)
        return len(ends) // 2

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.accepted += 1
                threading.Thread(target=self._relay, args=(client,), daemon=True).start()

    def _relay(self, client):
        with (
            contextlib.suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self.target)) as server,
        ):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.update((client, server))
            upstream = threading.Thread(target=self._pump, args=(client, server, False), daemon=True)
            upstream.start()
            self._pump(server, client, True)
            upstream.join()
            self._sockets.difference_update((client, server))

    def _pump(self, source, destination, downstream):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if self.recorded is not None:
                    self.recorded += data
                if self._swallowing:
                    self.fired += 1
                elif downstream:
                    self._pass(data, destination)
                else:
                    destination.sendall(data)
        if not self._swallowing:
            for end in (source, destination):
                with contextlib.suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def _pass(self, data, destination):
        fault, at = self._due(len(data))
        destination.sendall(data[:at])
        rest = data[at:]
        if fault == "cut":
            raise ConnectionResetError
        if fault == "hold" or self._holding_all:
            self._flowing.wait()
        if fault == "flip":
            rest = bytes([rest[0] ^ 0x10]) + rest[1:]
        elif fault == "drop":
            rest = rest[100:]
        elif fault == "repeat":
            rest = rest[:100] + rest
        if fault != "swallow":
            destination.sendall(rest)

    def _due(self, size):
        with self._lock:
            armed = self._armed
            if armed is None:
                return None, 0
            if armed[1] >= size:
                armed[1] -= size
                return None, 0
            self._armed = None
            if armed[0] == "hold":
                self._flowing.clear()
            self._swallowing |= armed[0] == "swallow"
            self.fired += 1
            return armed
