"""A Redis server of our own, and its outages."""

import contextlib
import signal
import subprocess
import time

import redis


class Server:
    """It listens only on a socket in `folder`, so no other server can take its place while it is down."""

    def __init__(self, folder):
        socket = folder / "redis.sock"
        self.url = f"unix://{socket}"
        self.client = redis.Redis.from_url(self.url, socket_timeout=1)
        self._command = ["redis-server", "--dir", folder, "--save", "", "--port", "0", "--unixsocket", socket]
        self._start()

    def _start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        while self._process.poll() is None:
            with contextlib.suppress(redis.RedisError):
                return self.client.ping()
            time.sleep(0.002)
        raise RuntimeError("redis-server did not start")

    def stall(self):
        """Returns what ends the outage."""
        self._process.send_signal(signal.SIGSTOP)
        return lambda: self._process.send_signal(signal.SIGCONT)

    def crash(self):
        """Returns what ends the outage. The server comes back with what it had, dead holders' leases too."""
        self.client.save()
        self.close()
        return self._start

    def damage(self, key, random):
        """Flip a bit of an entry's value, and say whether there was one."""
        with contextlib.suppress(redis.RedisError):
            for name in self.client.keys(f"*{key}*__entry__*"):
                at = int(random.random() * self.client.strlen(name) * 8)
                self.client.setbit(name, at, 1 - self.client.getbit(name, at))
                return True
        return False

    def close(self):
        self._process.kill()
        self._process.wait()
