"""Moves bytes to and from a server. A transport raises freely; `Server` checks, times and forgives it."""

from __future__ import annotations

import functools
import importlib
import ipaddress
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from knobs.backends.disk import files
from knobs.core.errors import KnobError
from knobs.namespaces import redis as settings


class Listed(NamedTuple):
    """A value on a server."""

    key: str
    name: str
    size: int
    written: float | None


class Transport:
    """What a kind of server must do to be a tier."""

    name: str
    """What messages call the server. It holds no secret."""
    knob: str
    """The knob that names this kind of server."""
    has_leases = False
    can_list = False
    is_far = False
    """Whether writes go on in the background. Its requests must then end by themselves: at `uploads.deadline`, or
    else after `cache.transfer_timeout`."""

    def get(self, key: str, names: Sequence[str]) -> dict[str, object]:
        """Return the key's values by name. A missing one is left out, or is `None`."""
        raise NotImplementedError

    def put(self, key: str, name: str, data: bytes) -> None:
        """Store a value, in place of any that the key has under this name."""
        raise NotImplementedError

    def listing(self) -> Iterator[Listed]:
        """Yield every value, in no order. Each page must come within a time limit."""
        raise NotImplementedError

    def lease(self, key: str, name: str, token: bytes, seconds: float) -> bool:
        """Take the right to make a value, if nobody has it. Return whether it is ours."""
        raise NotImplementedError

    def extend(self, key: str, name: str, token: bytes, seconds: float) -> None:
        """Make our lease last `seconds` from now; 0 ends it."""

    def prepare(self) -> None:
        """Do slow local work, which should not count against the server's time."""

    def after_fork(self) -> None:
        """Let go of what belongs to the parent."""

    def is_refusal(self, error: Exception) -> bool:
        """Return whether a failed write shows a server that is up, and so can still be read."""
        return not isinstance(error, TimeoutError | ConnectionError)

    def is_busy(self, error: Exception) -> bool:
        """Return whether the server asks to be asked again later."""
        return False

    def explain(self, error: Exception) -> str:
        """Return the error as short text that holds no secret."""
        return f"{type(error).__name__}: {str(error)[:300]}"


class ClassTransport(Transport):
    """Any class with the interface of Triton's `RemoteCacheBackend`."""

    knob = "cache.remote_manager_class"

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self.name = f"{backend.__module__}:{backend.__qualname__} (cache.remote_manager_class)"

    def get(self, key: str, names: Sequence[str]) -> dict[str, object]:
        return dict(self._backend(key).get(list(names)))

    def put(self, key: str, name: str, data: bytes) -> None:
        self._backend(key).put(name, data)


class RedisTransport(Transport):
    """One Redis server, or the cluster that it turns out to belong to."""

    knob = "redis.url"
    has_leases = can_list = True

    def __init__(self, url: str | None, host: str, port: int, timeout: float) -> None:
        self._url = url or _url_of(host, port)
        self._timeout = timeout
        parts = urlsplit(self._url)
        location = parts.path if parts.scheme == "unix" else parts.netloc.rpartition("@")[2]
        self.name = f"at {location or 'an invalid address'} ({'redis.url' if url else 'redis.host'})"
        passwords = [parts.password, unquote(parts.password or ""), *parse_qs(parts.query).get("password", [])]
        self._secrets = [password for password in passwords if password]
        # Before redis-py 6, any certificate of a trusted authority passes, whichever host it is for.
        options = {name: values[0].lower() for name, values in parse_qs(parts.query).items()}
        self._checks_host = (
            parts.scheme == "rediss"
            and options.get("ssl_cert_reqs") != "none"
            and options.get("ssl_check_hostname") not in ("0", "f", "false", "n", "no")
        )
        self._is_cluster = False
        self._library: Any = None
        self.after_fork()

    def after_fork(self) -> None:
        self._client: Any = None
        self._connecting = threading.Lock()

    def prepare(self) -> None:
        if not self._url:  # the value is not shown: it may be a URL with a password
            raise KnobError("redis.host must be a bare host name or address; for anything more, set redis.url")
        if self._library is None:
            try:
                self._library = importlib.import_module("redis")
            except ImportError:
                raise KnobError("the redis package is missing; pip install redis") from None

    def _connect(self) -> Any:
        """Return the client, which is made at the first need."""
        with self._connecting:
            if self._client is None:
                self.prepare()
                library = self._library
                # One more try mends a connection that the server dropped while it was idle. redis-py's default
                # also retries timeouts, with pauses, which would multiply redis.timeout.
                retry = library.retry.Retry(library.backoff.NoBackoff(), 1, (library.ConnectionError,))
                options: dict[str, Any] = {"ssl_check_hostname": True} if self._checks_host else {}
                if options and self._is_cluster and "ssl_check_hostname" not in library.cluster.REDIS_ALLOWED_KEYS:
                    options = {"connection_pool_class": functools.partial(library.ConnectionPool, **options)}
                self._client = (library.RedisCluster if self._is_cluster else library.Redis).from_url(
                    self._url,
                    socket_timeout=self._timeout,
                    socket_connect_timeout=self._timeout,
                    retry=retry,
                    **options,
                )
            return self._client

    def _run(self, command: Callable[[Any], Any]) -> Any:
        """Return `command(client)`. Connect anew and retry once if the server is part of a cluster, or was demoted."""
        client = self._connect()
        errors = self._library.exceptions
        try:
            return command(client)
        except errors.ResponseError as error:
            # Before redis-py 6, a client of one server leaves these errors as text.
            from_a_cluster = isinstance(error, errors.AskError | errors.ClusterCrossSlotError) or str(error).startswith(
                ("MOVED ", "ASK ", "CROSSSLOT ")
            )
            # After a failover, this connection leads to a replica, while the address leads to the new primary.
            demoted = isinstance(error, errors.ReadOnlyError) or "MASTER is down" in str(error)
            if not (from_a_cluster or demoted) or isinstance(client, self._library.RedisCluster):
                raise
            with self._connecting:
                if self._client is client:
                    self._is_cluster, self._client = from_a_cluster, None
            return command(self._connect())

    @staticmethod
    def _address(key: str, name: str) -> str:
        """Return the Redis key of a value, by `redis.key_format`."""
        with suppress(LookupError, ValueError, AttributeError):
            address = settings.key_format.format(key=key, filename=name)
            if key in address and name in address:
                return address
        raise KnobError(
            f"redis.key_format={settings.key_format!r} must hold {{key}} and {{filename}}, and double any other brace"
        )

    def get(self, key: str, names: Sequence[str]) -> dict[str, object]:
        addresses = [self._address(key, name) for name in names]
        if not addresses:
            return {}
        # MGET answers nil for a value of another type, where GET fails. A cluster needs one MGET a slot.
        values = self._run(lambda client: getattr(client, "mget_nonatomic", client.mget)(addresses))
        return dict(zip(names, values, strict=True))

    def put(self, key: str, name: str, data: bytes) -> None:
        ttl = settings.ttl
        self._run(lambda client: client.set(self._address(key, name), data, px=_milliseconds(ttl) if ttl else None))

    def listing(self) -> Iterator[Listed]:
        shape = self._address("\0", "\1")
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", shape).replace("\0", "*").replace("\1", "*")
        fields = re.escape(shape).replace("\0", "(?P<key>[A-Z2-7]{52})", 1).replace("\1", "(?P<name>.+)", 1)
        parse = re.compile(fields.replace("\0", ".+").replace("\1", ".+")).fullmatch
        self._run(lambda client: client.mget([self._address("A", "a")]))  # finds out whether it is a cluster
        addresses = self._run(lambda client: set(client.scan_iter(pattern, count=1000, _type="string")))
        parsed = (parse(address.decode(errors="replace")) for address in addresses)
        matches = [match for match in parsed if match]
        batch = self._connect().pipeline(transaction=False)
        for match in matches:
            batch.strlen(match[0])
        for match, size in zip(matches, batch.execute(), strict=True):
            yield Listed(match["key"], match["name"], size, None)

    def lease(self, key: str, name: str, token: bytes, seconds: float) -> bool:
        """Try to take the lease.

        One whose holder died on this machine, or that never expires, is ended for the next try.
        """
        address = self._address(key, name)
        if self._run(lambda client: client.set(address, token, nx=True, px=_milliseconds(seconds))):
            return True
        holder = self.get(key, [name])[name]
        if holder == token:  # The answer to our request was lost, and redis-py repeated it.
            return True
        if isinstance(holder, bytes) and files.is_abandoned(holder.decode(errors="replace"), idle=0):
            self.extend(key, name, holder, 0)
        else:
            with suppress(self._library.ResponseError):  # an ACL may leave PTTL out
                if self._run(lambda client: client.pttl(address)) == -1:
                    self._run(lambda client: client.pexpire(address, 0))
        return False

    def extend(self, key: str, name: str, token: bytes, seconds: float) -> None:
        """Renew or end the lease, if it is still ours.

        This takes two commands and no script, which managed servers may forbid. Losing the race costs one compile.
        """
        address = self._address(key, name)
        if self._run(lambda client: client.get(address)) == token:
            self._run(lambda client: client.pexpire(address, _milliseconds(seconds) if seconds else 0))

    def is_refusal(self, error: Exception) -> bool:
        return self._library is not None and isinstance(error, self._library.ResponseError)

    def explain(self, error: Exception) -> str:
        text = str(error)
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text[:300] if isinstance(error, KnobError) else f"{type(error).__name__}: {text[:300]}"


def _url_of(host: str, port: int) -> str:
    """Return the URL of a host and port, or "" if `host` is neither a name nor an address."""
    with suppress(ValueError):
        return f"redis://[{ipaddress.IPv6Address(host.strip('[]'))}]:{port}"
    return f"redis://{host}:{port}" if re.fullmatch(r"[\w.-]+", host, re.ASCII) else ""


def _milliseconds(seconds: float) -> int:
    return max(1, round(seconds * 1000))
