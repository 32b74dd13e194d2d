"""A real S3 server on loopback: SeaweedFS, which `scripts/test` installs."""

import contextlib
import itertools
import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
from pathlib import Path

from tests.backends.cache.support import wait_until

INSTALLED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "triton-knobs/seaweedfs/bin")
BUCKET = "kernels"
SECRET = "not-a-real-secret"
USERS = {"writer": ["Admin", "Read", "List", "Write"], "reader": ["Read", "List"]}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class S3:
    def __init__(self, port):
        self.port = port
        self._prefixes = itertools.count()

    def variables(self, user="writer", port=None):
        """With an endpoint and keys, obstore talks to nothing else."""
        return {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port or self.port}",
            "AWS_ACCESS_KEY_ID": user,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
        }

    def new_url(self):
        return f"s3://{BUCKET}/team/{next(self._prefixes)}"

    def client(self, url=f"s3://{BUCKET}"):
        from obstore.store import S3Store  # Its threads stay out of runs that use no bucket.

        config = {name.lower(): text for name, text in self.variables().items()}
        return S3Store.from_url(
            url, config=config, client_options={"allow_http": True}, retry_config={"max_retries": 0}
        )


@contextlib.contextmanager
def s3_server():
    from obstore.exceptions import BaseError

    weed = shutil.which("weed", path=f"{INSTALLED}{os.pathsep}{os.environ['PATH']}")
    assert weed, "These tests need SeaweedFS, which scripts/test installs."
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w") as log:
        identities = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": SECRET}], "actions": actions}
            for name, actions in USERS.items()
        ]
        Path(folder, "s3.json").write_text(json.dumps({"identities": identities}))
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 32,
            "volume.minFreeSpace": "1MiB",
            "filer.localSocket": f"{folder}/filer.sock",
            "s3": "true",
            "s3.config": f"{folder}/s3.json",
            "s3.localSocket": f"{folder}/s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        server = S3(ports["s3.port"])

        def takes_a_write():  # The first one makes the bucket.
            assert process.poll() is None, Path(log.name).read_text()[-3000:]
            with contextlib.suppress(BaseError, OSError):
                socket.create_connection(("127.0.0.1", server.port)).close()
                return server.client().put("ready", b"yes")

        try:
            wait_until(takes_a_write)
            wait_until(takes_a_write)  # The second one sits out the 15 s that a new master waits, whatever its options.
            yield server
        finally:
            process.kill()
            process.wait()
            for name, port in ports.items():  # It has no option to move these.
                Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


class _Relayed(socketserver.BaseRequestHandler):
    def handle(self):
        near = self.request
        if self.server.behind is None:
            return
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.server.behind)) as far:
            for each in (near, far):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._answers, args=(far,), daemon=True).start()
            while data := near.recv(1 << 16):
                if line := re.match(rb"(GET|PUT|POST|DELETE) (\S+) HTTP/1.1\r\n", data):
                    self.server.seen.append(request := (line[1].decode(), line[2].decode()))
                    if status := self.server.rule(*request):
                        near.sendall(b'HTTP/1.1 %d No\r\nETag: "1"\r\nContent-Length: 0\r\n' % status)
                        near.sendall(b"Connection: close\r\n\r\n")
                        while near.recv(1 << 16):
                            pass
                        break
                far.sendall(data)
            far.shutdown(socket.SHUT_WR)

    def _answers(self, far):
        with contextlib.suppress(OSError):
            while data := far.recv(1 << 16):
                self.request.sendall(data)


class Relay(socketserver.ThreadingTCPServer):
    """Stands in front of the server. `rule(method, path)` may hold a request up, or return a status to answer with.

    While `behind` is None, it hangs up at once.
    """

    daemon_threads, request_queue_size = True, 256

    def __init__(self, server, rule=lambda method, path: None):
        super().__init__(("127.0.0.1", 0), _Relayed)
        self.behind, self.port, self.rule, self.seen = server.port, self.server_address[1], rule, []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
