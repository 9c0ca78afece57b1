"""Tests the download of weights, against a local mock of the Hugging Face Hub."""

import http.server
import os
import subprocess
import sys
import threading

FAKE_WEIGHTS = b"fake weights"
FETCH_SCRIPT = """
import sys
from vidjax import InputError
from vidjax.pretrained.download import fetch_from_hub

for line in sys.stdin:
    try:
        paths = fetch_from_hub(line.strip(), ["model.safetensors"], alternative="give up")
        print(paths["model.safetensors"].read_text(), flush=True)
    except InputError as error:
        print(str(error).replace("\\n", " "), flush=True)
"""


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    """Serves `FAKE_WEIGHTS` at every path, and records the requested paths."""

    def do_HEAD(self):
        self.server.requested_paths.append(self.path)
        self.send_response(200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", '"b"')
        self.send_header("Content-Length", len(FAKE_WEIGHTS))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(FAKE_WEIGHTS)

    def log_message(self, *_args):
        pass


def test_fetch_from_hub_downloads_once_and_reports_manual_path_when_offline(tmp_path):
    server = http.server.HTTPServer(("127.0.0.1", 0), MockHubHandler)
    server.requested_paths = []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "*"}
    environment |= {"HF_HOME": str(tmp_path / "hub"), "VIDJAX_CACHE": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-c", FETCH_SCRIPT],
        env=environment,
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:

        def fetch_weights(repository_id):
            """Returns the file's content or the error message."""
            print(repository_id, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        assert fetch_weights("timm/first") == FAKE_WEIGHTS.decode()
        server.requested_paths.clear()
        assert fetch_weights("timm/first") == FAKE_WEIGHTS.decode()
        assert not server.requested_paths
        server.shutdown()
        server.server_close()

        message = fetch_weights("timm/second")
        manual_path = tmp_path / "weights/timm/second/model.safetensors"
        assert "huggingface.co/timm/second/resolve/main/model.safetensors" in message
        assert f"into   {manual_path.parent} or give up." in message
        manual_path.parent.mkdir(parents=True)
        manual_path.write_text("manual copy")
        assert fetch_weights("timm/second") == "manual copy"
        assert process.communicate() == ("", "")  # No progress bar and no retry messages.
