"""A mock Google Cloud Storage server on loopback, with the JSON API subset that vidjax uses."""

import base64
import collections
import hashlib
import itertools
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

BUCKET_NAME = "mock"
_PATH_PATTERN = re.compile(
    r"(?:/download|/upload)?/storage/v1/b/([^/]+)(/o)?/?([^/]*)(?:/(\w+)/(.*))?"
)


class FakeGcsServer(ThreadingHTTPServer):
    """Serves one bucket. Requests take `latency` seconds, and `requests` counts them by type."""

    request_queue_size = 512
    forbidden = None
    """If set, requests whose URL contains this text fail with `forbidden_status`."""
    forbidden_status = 403
    bucket_get_status = 403
    """The status of `buckets.get`: 403 for an objects-only role, or 401 for an anonymous caller."""

    def __init__(self, latency=0.01):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.latency = latency
        self.requests = collections.Counter()
        self.bytes_sent = 0
        self.objects = {}
        self.uploads = {}
        self.lock = threading.Lock()
        self.generations = itertools.count(1)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Ignores connection errors, since tests kill clients deliberately."""

    @property
    def environment(self):
        """The variables that direct every client to this server and disable credential lookup.

        gcsfs keeps its default class, which creates no gRPC client for an `http://` address.
        """
        address = f"127.0.0.1:{self.server_port}"
        return {
            "STORAGE_EMULATOR_HOST": f"http://{address}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{address}",
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "/no/credentials.json",
            "FSSPEC_GCS_TOKEN": "anon",
            "EPATH_USE_TF": "0",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), address),
        }

    def put(self, name, content):
        """Stores an object, and returns its metadata."""
        checksums = google_crc32c.Checksum(content).digest(), hashlib.md5(content).digest()
        crc32c, md5 = (base64.b64encode(digest).decode() for digest in checksums)
        now = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
        metadata = {
            "kind": "storage#object",
            "bucket": BUCKET_NAME,
            "name": name,
            "metageneration": "1",
        }
        metadata |= {"size": str(len(content)), "generation": str(next(self.generations))}
        metadata |= {"timeCreated": now, "updated": now, "crc32c": crc32c, "md5Hash": md5}
        self.objects[name] = content, metadata
        return metadata

    def upload(self, directory, prefix):
        """Copies a local directory into the bucket, and returns its `gs://` URL."""
        for path in Path(directory).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(directory).as_posix()}", path.read_bytes())
        return f"gs://{BUCKET_NAME}/{prefix}"

    def get_contents(self, prefix):
        """Returns the content of each object below `prefix`, by relative name."""
        names = (name for name in list(self.objects) if name.startswith(f"{prefix}/"))
        return {name[len(prefix) + 1 :]: self.objects[name][0] for name in names}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle_request(self):
        self.body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        if len(self.body) < size:  # The client was killed.
            return
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        time.sleep(self.server.latency)
        with self.server.lock:
            request_type, (status, content, *headers) = self.route_request(
                _PATH_PATTERN.fullmatch(url.path)
            )
            self.server.requests[request_type] += 1
            if request_type == "read":
                self.server.bytes_sent += len(content)
        if status >= 400:
            content = {"error": {"code": status, "message": self.responses[status][0]}}
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        for header in [*headers, ("Content-Length", len(content))]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = handle_request  # noqa: N815

    def route_request(self, match):
        if not match or match[1] != BUCKET_NAME:
            return "unknown", (404, b"")
        if self.server.forbidden and self.server.forbidden in self.path:
            return "rejected", (self.server.forbidden_status, b"")
        name = unquote(match[3])
        if not match[2]:
            return "bucket", (self.server.bucket_get_status, b"")
        if not name:
            if self.command == "GET":
                return "list", self.list_objects()
            return "write", self.write_object()
        if name not in self.server.objects:
            return "missing", (404, b"")
        content, metadata = self.server.objects[name]
        if not self.meets_precondition(name):
            return "rejected", (412, b"")
        if match[4]:
            copy = self.server.put(unquote(match[5].rpartition("/")[2]), content)
            if match[4] == "moveTo":
                del self.server.objects[name]
            return "copy", (200, copy | {"done": True, "resource": copy})
        if self.command == "DELETE":
            del self.server.objects[name]
            return "delete", (204, b"")
        if self.query.get("ifGenerationNotMatch") == metadata["generation"]:
            return "stat", (304, b"")
        if self.query.get("alt") != "media":
            return "stat", (200, metadata)
        return "read", self.read_object(content, ("x-goog-generation", metadata["generation"]))

    def meets_precondition(self, name):
        generation = self.server.objects.get(name, (0, {"generation": "0"}))[1]["generation"]
        return self.query.get("ifGenerationMatch", generation) == generation

    def read_object(self, content, generation):
        if not (range_match := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, generation
        start = (
            int(range_match[1]) if range_match[1] else max(len(content) - int(range_match[2]), 0)
        )
        chunk = content[
            start : int(range_match[2]) + 1 if range_match[1] and range_match[2] else None
        ]
        content_range = "Content-Range", f"bytes {start}-{start + len(chunk) - 1}/{len(content)}"
        return (206, chunk, generation, content_range) if chunk else (416, b"")

    def list_objects(self):
        prefix = self.query.get("prefix", "")
        delimiter = self.query.get("delimiter")
        start_name = self.query.get("startOffset", "")
        end_name = self.query.get("endOffset")
        entries = {}
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and name >= start_name and (not end_name or name < end_name):
                component, separator, _ = name[len(prefix) :].partition(delimiter or "\0")
                entries[prefix + component + separator] = (
                    None if separator else self.server.objects[name][1]
                )
        names = [name for name in entries if name > self.query.get("pageToken", "")]
        page = names[: min(int(self.query.get("maxResults", 1000)), 1000)]
        fields = {
            "items": [entries[name] for name in page if entries[name]],
            "prefixes": [name for name in page if not entries[name]],
            "nextPageToken": len(page) < len(names) and page[-1],
        }
        return 200, {"kind": "storage#objects"} | {
            key: value for key, value in fields.items() if value
        }

    def write_object(self):
        name = self.query.get("name")
        content = self.body
        uploads = self.server.uploads
        if self.command == "DELETE":
            return 204, b""
        if "upload_id" in self.query:
            name, buffer = uploads[self.query["upload_id"]]
            buffer += content
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", ("Range", f"bytes=0-{len(buffer) - 1}")
            content = bytes(uploads.pop(self.query["upload_id"])[1])
        elif self.query["uploadType"] == "resumable":
            upload_id = str(next(self.server.generations))
            uploads[upload_id] = name or json.loads(content)["name"], bytearray()
            upload_url = f"http://{self.headers['Host']}/upload/storage/v1/b/{BUCKET_NAME}/o?upload_id={upload_id}"
            return 200, b"", ("Location", upload_url)
        elif self.query["uploadType"] == "multipart":
            boundary = (
                b"--" + self.headers["Content-Type"].partition("boundary=")[2].strip('"').encode()
            )
            bodies = (
                re.split(rb"\r?\n\r?\n", section, maxsplit=1)[1]
                for section in content.split(boundary)[1:3]
            )
            name = json.loads(next(bodies))["name"]
            content = next(bodies)[:-1]
        return (
            (200, self.server.put(name, content)) if self.meets_precondition(name) else (412, b"")
        )
