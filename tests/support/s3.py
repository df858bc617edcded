"""A real S3 server on loopback, and a proxy in front of it that counts, delays and fails."""

import asyncio
import json
import os
import re
import socket
import struct
import sys
import tempfile
import threading
from collections import deque
from contextlib import contextmanager, suppress
from pathlib import Path

import botocore.session

from tests.support.processes import Process, free_address

KEY, SECRET = "dummy-key-id", "dummy-secret-4f1c9a"


def environment(endpoint):
    """The variables that point S3 clients at `endpoint`, and at nothing else."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@contextmanager
def s3_server(minio=False):
    """Runs moto's server, or the much faster `minio` from PATH, and yields its port."""
    port = free_address().rpartition(":")[2]
    with tempfile.TemporaryDirectory() as folder:
        if minio:
            command = ["minio", "server", folder, "--address", f"127.0.0.1:{port}"]
            command += ["--certs-dir", f"{folder}/.certs"]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
        options = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        options |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        with Process(command, options) as process:
            process.expect("Running on|API: ")
            yield int(port)


class Bucket:
    """A new bucket. Feeder reaches it through `proxy`, and these methods reach it directly."""

    def __init__(self, port, name):
        self.name, self.url = name, f"s3://{name}"
        self.proxy = Proxy(port)
        self.environment = environment(self.proxy.url)
        self._client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{port}",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
        )
        self._client.create_bucket(Bucket=name)

    def put(self, key, data):
        self._client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def delete(self, key):
        self._client.delete_object(Bucket=self.name, Key=key)

    def make_public(self):
        """Makes the bucket a web server too, at f"{proxy.url}/{name}"."""
        statement = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": "s3:*",
        }  # for moto, HEAD is no "Get"
        statement["Resource"] = f"arn:aws:s3:::{self.name}/*"
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        self._client.put_bucket_policy(Bucket=self.name, Policy=policy)

    def upload(self, folder, prefix="corpus"):
        """Copies a local folder to `prefix`, and returns its URL."""
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            self.put(f"{prefix}/{file.relative_to(folder).as_posix()}", file.read_bytes())
        return f"{self.url}/{prefix}"


class Proxy:
    """An HTTP proxy on a thread of its own. Its attributes may be set at any time.

    A fault is a status such as 503, a status and an error code such as (400, "ExpiredToken"),
    "reset" to drop the connection, or "short" to drop it in the middle of the reply's body.
    """

    def __init__(self, upstream_port):
        self.delay = 0.0
        """Seconds that are added to every request."""
        self.faults = deque()
        """Each request takes one of these faults, while there are any. None lets it pass."""
        self.outage = None
        """The fault that all requests get while it is set."""
        self.fault_of = lambda request: None
        """Gives the fault for a request's first line, when the two above give none."""
        self.requests = []
        """The first line of every request, such as "GET /bucket/key"."""
        self.bytes = 0
        """The bytes of all bodies that were sent to clients."""
        self._has_request = threading.Condition()
        self._upstream_port = upstream_port
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._loop, self._closed = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[self._run(listener)], daemon=True
        )
        self._thread.start()

    def reset_counts(self):
        self.requests, self.bytes = [], 0

    def wait_for_requests(self, count, seconds):
        """Waits until so many requests have got past the choice of their fault."""
        with self._has_request:
            assert self._has_request.wait_for(lambda: len(self.requests) >= count, seconds)

    def close(self):
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()
        self._loop.close()

    async def _run(self, listener):
        server = await asyncio.start_server(self._serve, sock=listener)
        await self._closed.wait()
        server.close()
        connections = asyncio.all_tasks() - {asyncio.current_task()}
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)

    async def _serve(self, reader, writer):
        upstream = _Upstream(self._upstream_port)
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(EOFError, OSError, asyncio.CancelledError):
            while True:
                request = await reader.readuntil(b"\r\n\r\n")
                request += await reader.readexactly(_content_length(request) or 0)
                line = request[: request.index(b" HTTP/")].decode()
                fault = self.outage or (self.faults.popleft() if self.faults else None)
                fault = fault or self.fault_of(line)
                with self._has_request:
                    self.requests.append(line)
                    self._has_request.notify_all()
                if self.delay:
                    await asyncio.sleep(self.delay)
                if fault == "reset":
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
                    break
                if fault in (None, "short"):
                    head, body = await upstream.ask(request)
                else:
                    head, body = _error_reply(request, fault)
                body = body[: len(body) // 2] if fault == "short" else body
                self.bytes += len(body)
                writer.write(head + body)
                await writer.drain()
                if fault == "short":
                    break
        writer.close()
        upstream.close()


_NO_LINGER = struct.pack("ii", 1, 0)
_ERROR_CODES = {403: "AccessDenied", 404: "NoSuchKey", 500: "InternalError", 503: "SlowDown"}


class _Upstream:
    """A connection to the server, which is opened again whenever the server has closed it."""

    def __init__(self, port):
        self._port = port
        self._reader = self._writer = None

    async def ask(self, request):
        if self._writer is None or self._reader.at_eof():
            self.close()
            self._reader, self._writer = await asyncio.open_connection(
                "127.0.0.1", self._port, limit=1 << 22
            )
        self._writer.write(request)
        head, body = await self._reader.readuntil(b"\r\n\r\n"), b""
        if request.startswith(b"HEAD"):
            pass
        elif b"transfer-encoding: chunked" in head.lower():
            body = await self._reader.readuntil(b"\r\n0\r\n\r\n")
        else:
            body = await self._reader.readexactly(_content_length(head) or 0)
        head, is_closed = re.subn(rb"(?i)connection: close\r\n", b"", head)
        if is_closed:
            self.close()
        return head, body

    def close(self):
        if self._writer:
            self._writer.close()
        self._writer = None


def _content_length(head):
    found = re.search(rb"(?i)\r\ncontent-length: *(\d+)", head)
    return found and int(found[1])


def _error_reply(request, fault):
    status, code = fault if isinstance(fault, tuple) else (fault, _ERROR_CODES.get(fault, "Error"))
    # Like S3's own errors, this one repeats a credential.
    body = f"<Error><Code>{code}</Code><AWSAccessKeyId>{KEY}</AWSAccessKeyId></Error>".encode()
    head = f"HTTP/1.1 {status} Fault\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    return head, b"" if request.startswith(b"HEAD") else body
