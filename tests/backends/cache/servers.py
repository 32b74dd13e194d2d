"""Real Redis servers, each on a socket or port of its own."""

import contextlib
import signal
import socket
import subprocess
import tempfile

import redis

from tests.backends.cache.support import wait_until


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    def __init__(self, folder, options, password):
        self.socket = f"{folder}/redis.sock"
        self.url = f"unix://{self.socket}"
        self._command = ["redis-server", "--dir", folder, "--save", "", "--bind", "127.0.0.1", "--port", "0"]
        self._command += ["--unixsocket", self.socket, *map(str, options)]
        self._command += ["--requirepass", password] if password else []
        self.client = redis.Redis.from_url(self.url, password=password, socket_timeout=30)

    def start(self):
        try:
            self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        except FileNotFoundError:
            raise AssertionError("These tests need redis-server: apt-get install redis-server") from None
        wait_until(self._answers)

    def _answers(self):
        assert self.process.poll() is None, f"{self._command} ended"
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    def stall(self):
        self.process.send_signal(signal.SIGSTOP)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def commands(self):
        """How often each command ran since the last call, leaving out those that set a connection up."""
        calls = {name.removeprefix("cmdstat_"): row["calls"] for name, row in self.client.info("commandstats").items()}
        self.client.config_resetstat()
        return {name: n for name, n in calls.items() if not name.startswith(("client", "config", "hello", "info"))}


@contextlib.contextmanager
def redis_server(*options, password=None):
    with tempfile.TemporaryDirectory() as folder:  # short, because a socket's path may have only 107 bytes
        server = Server(folder, options, password)
        try:
            server.start()
            yield server
        finally:
            server.client.close()
            if hasattr(server, "process"):
                server.stop()
