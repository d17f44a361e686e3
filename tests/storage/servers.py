"""Bucket servers on loopback, and a proxy that watches and breaks requests. For scenarios in an isolated network."""

import http.client
import http.server
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from tests.network import ROOT, serve

PORT, PROXY_PORT = 9000, 9001
KEY, SECRET = "dummy", "dummy-secret"
DENIED = (403, [], b"<Error><Code>AccessDenied</Code></Error>")
_NOT_FORWARDED = ("content-length", "transfer-encoding", "connection", "date", "server")


def minio():
    return shutil.which("minio", path=f"{ROOT}/.minio/bin{os.pathsep}{os.environ['PATH']}")


def require_server(kind):
    if kind == "minio" and minio() is None:
        pytest.skip("MinIO is not on the PATH, and `make .minio` needs micromamba to install it from conda-forge")


class Server:
    """Of a kind: "s3" is moto, "minio" is MinIO and "gs" is an emulator. It is seen through the cloud's own client."""

    def __init__(self, kind, **environment):
        self.url = "gs://bucket" if kind == "gs" else "s3://bucket"
        self.endpoint_variable = "STORAGE_EMULATOR_HOST" if kind == "gs" else "AWS_ENDPOINT_URL"
        os.environ[self.endpoint_variable] = f"http://127.0.0.1:{PORT}"
        if kind == "gs":
            self._start_gcs()
        else:
            self._start_s3(kind, environment)

    def _start_s3(self, kind, environment):
        import boto3

        os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
        os.environ.update(AWS_DEFAULT_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
        if kind == "minio":
            self.data = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            environment |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": self.data.name}
            environment |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
            command = (minio(), "server", f"--address=127.0.0.1:{PORT}", f"{self.data.name}/data")
        else:
            command = (sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(PORT))
        self.process = serve(PORT, *command, env=os.environ | environment)
        self.bucket = bucket = boto3.resource("s3").create_bucket(Bucket="bucket")
        self.put = lambda key, data: bucket.put_object(Key=key, Body=data)
        self.get = lambda key: bucket.Object(key).get()["Body"].read()
        self.keys = lambda prefix: [found.key for found in bucket.objects.filter(Prefix=prefix)]
        self.unfinished = lambda: [upload.object_key for upload in bucket.multipart_uploads.all()]

    def _start_gcs(self):
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import storage

        options = ("--host=127.0.0.1", f"--port={PORT}", "--in-memory", "--default-bucket=bucket")
        self.process = serve(PORT, sys.executable, "-m", "gcp_storage_emulator", "start", *options)
        bucket = storage.Client("test", AnonymousCredentials()).bucket("bucket")
        self.put = lambda key, data: bucket.blob(key).upload_from_string(data)
        self.get = lambda key: bucket.blob(key).download_as_bytes()
        self.keys = lambda prefix: [blob.name for blob in bucket.list_blobs(prefix=prefix)]
        self.unfinished = lambda: [key for key in self.keys("") if key.endswith(".bridge-part")]

    def behind_proxy(self):
        """From here on, our requests pass the hook. Those of this object's own methods do not."""
        proxy = _Listener(("127.0.0.1", PROXY_PORT), _Proxy)
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        os.environ[self.endpoint_variable] = f"http://127.0.0.1:{PROXY_PORT}"
        return self

    def upload(self, folder, prefix):
        for file in Path(folder).rglob("*"):
            if file.is_file() and file.stat().st_size:
                self.put(f"{prefix}/{file.relative_to(folder)}", file.read_bytes())
        return f"{self.url}/{prefix}"

    def download(self, prefix, folder):
        for key in self.keys(prefix + "/"):
            (file := Path(folder, key)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self.get(key))
        return Path(folder, prefix)


class Request(NamedTuple):
    method: str
    key: str  # in S3, or the prefix that is listed
    headers: http.client.HTTPMessage
    query: dict[str, list[str]]
    body: bytes


def hooked(hook=lambda request, forward: forward()):
    """`hook(request, forward)` gives the status, headers and body of each answer. A short body ends the connection."""
    _Proxy.hook = staticmethod(hook)


def requests_of(call):
    """Those that the call makes."""
    made = []
    hooked(lambda request, forward: (made.append(request), forward())[1])
    call()
    hooked()
    return made


class _Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


class _Proxy(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True
    hook = staticmethod(lambda request, forward: forward())

    def answer(self):
        url = urlsplit(self.path)
        query = parse_qs(url.query, keep_blank_values=True)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        key = unquote(url.path).removeprefix("/bucket").lstrip("/") or query.get("prefix", [""])[0]

        def forward():
            server = http.client.HTTPConnection("127.0.0.1", PORT)
            server.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            answer = server.getresponse()
            return answer.status, answer.getheaders(), answer.read()

        status, headers, data = _Proxy.hook(Request(self.command, key, self.headers, query, body), forward)
        length = next((int(value) for name, value in headers if name.lower() == "content-length"), len(data))
        self.send_response(status)
        for name, value in headers:
            if name.lower() not in _NOT_FORWARDED:
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)
            self.close_connection = len(data) < length

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = answer

    def log_message(self, *arguments):
        pass
