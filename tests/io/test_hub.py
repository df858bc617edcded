"""`hf://` corpora, read by the Hub's own library from a mock of the Hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest

from tests.support.batches import numpy_loader, run, unbroken
from tests.support.corpora import make_shards, write_config
from tests.support.processes import error_of, feeder

REPOSITORY, TOKEN, COMMIT = "datasets/lab/speech", "hf_dummy4f1c9a", "c" * 40
PAGE = 2


class Hub(BaseHTTPRequestHandler):
    """Serves the files of `server.folder` as one gated dataset."""

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append(f"{self.command} {url.path}")
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        _, _, name = unquote(url.path).partition(f"{REPOSITORY}/")[2].partition("/")
        file = self.server.folder / name.partition("/")[2]
        is_listing = url.path.startswith("/api/")
        if not (file.is_dir() if is_listing else file.is_file()):
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        if is_listing:
            return self.list(file, url)
        data = file.read_bytes()
        return self.reply(200, {"ETag": f'"{hashlib.sha256(data).hexdigest()}"'}, data)

    do_HEAD = do_GET

    def list(self, folder, url):
        query = parse_qs(url.query)
        is_recursive, start = query["recursive"][0].lower(), int(query.get("start", [0])[0])
        paths = sorted(folder.rglob("*") if is_recursive == "true" else folder.iterdir())
        more = f"{self.server.url}{url.path}?recursive={is_recursive}&start={start + PAGE}"
        link = {"Link": f'<{more}>; rel="next"'} if start + PAGE < len(paths) else {}
        self.reply(200, link, json.dumps(list(map(self.entry, paths[start:][:PAGE]))).encode())

    def entry(self, path):
        entry = {"path": path.relative_to(self.server.folder).as_posix(), "oid": "0" * 40}
        if path.is_dir():
            return entry | {"type": "directory"}
        data = path.read_bytes()
        lfs = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return entry | {"type": "file", "size": len(data), "lfs": lfs}

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for pair in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body)}).items():
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The library reads its environment once, so only other processes may use this."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = tmp_path / "hub", []
        server.url = f"http://127.0.0.1:{server.server_port}"
        make_shards(server.folder / "data", 3)
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": tmp_path / "home",
            "HF_HUB_DISABLE_TELEMETRY": 1,
            "FEEDER_CACHE": tmp_path / "cache",
            "NO_PROXY": "127.0.0.1",
        }.items():
            monkeypatch.setenv(name, str(value))
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("path", ["", "@v1/data/*.tar"])
def test_each_file_is_downloaded_once_and_gives_the_local_batches(tmp_path, hub, path):
    config = write_config(tmp_path, f"hf://{REPOSITORY}{path}")
    with numpy_loader(config) as loader:
        seen = run(loader, epochs=2)
    assert seen == unbroken(write_config(tmp_path, hub.folder, "local.toml"), epochs=2)
    downloads = [each for each in hub.requests if each.startswith(f"GET /{REPOSITORY}/resolve")]
    assert len(downloads) == len(set(downloads)) == 3


def test_errors_name_the_url_and_the_cause(hub, monkeypatch):
    missing = f"hf://{REPOSITORY}/data/none.tar"
    assert f"{missing} does not exist" in " ".join(error_of(feeder("check", missing)).split())
    monkeypatch.setenv("HF_TOKEN", "hf_wrong4f1c9a")
    message = " ".join(error_of(feeder("check", f"hf://{REPOSITORY}")).split())
    assert f"hf://{REPOSITORY}: access was refused (HTTP 401 GatedRepo)" in message
    assert "HF_TOKEN" in message
    assert "4f1c9a" not in message
