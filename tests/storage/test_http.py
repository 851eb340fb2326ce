"""Reading from a web server."""

import functools
import os
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import archiver
from archiver.errors import StorageError, UsageError
from archiver.storage import locate, ranges, retries
from tests.backends import NAMES
from tests.container.generations import generation, number_of
from tests.storage.proxy import CUT, RESET, Proxy, Refuse

pytestmark = pytest.mark.quick


class Files(SimpleHTTPRequestHandler):
    """The standard library's server, which knows no ranges."""

    def log_message(self, *arguments):
        pass

    def send_head(self):
        if self.path.startswith("/slow/"):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Endless: ")
            while True:
                self.wfile.write(b".")
                time.sleep(0.01)
        if self.path.startswith("/partial/") and "Range" in self.headers:
            self.wfile.write(b"HTTP/1.1 206 OK\r\nContent-Range: bytes 7-7/*\r\n")
            self.wfile.write(b"Content-Length: 1\r\n\r\n.")
            return None
        if not self.path.startswith("/moved/"):
            return super().send_head()
        self.send_response(302)
        self.send_header("Location", self.path.removeprefix("/moved"))
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def site(tmp_path):
    handler = functools.partial(Files, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.handle_error = lambda *arguments: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        with Proxy(f"http://127.0.0.1:{server.server_port}") as proxy:
            yield proxy
        server.shutdown()


def test_both_containers_load_and_copy(site, path, tmp_path):
    archiver.dump(generation(1), path)
    url = f"{site.url}/moved/{path.name}"
    assert number_of(archiver.load(url)) == archiver.load(url, select="number") == 1
    archiver.copy(url, tmp_path / "copy")
    assert number_of(archiver.load(tmp_path / "copy")) == 1
    assert {request.method for request in site.requests} == {"GET"}


def test_the_query_the_login_and_headers_go_with_every_request(site, path):
    archiver.dump(generation(1), path)
    url = f"{site.url}/{path.name}?token=hush".replace("//", "//me:hush@")
    with archiver.open(url, storage_options={"headers": {"X-Team": "vision"}}) as archive:
        archive.verify()
        assert "hush" not in repr(archive)
    sent = {(r.query, r.headers["authorization"], r.headers["x-team"]) for r in site.requests}
    assert sent == {("token=hush", "Basic bWU6aHVzaA==", "vision")}


@pytest.mark.parametrize("fault", [CUT, RESET, Refuse(429, "Busy")], ids=["cut", "reset", "429"])
def test_faults_are_retried(site, path, fault):
    archiver.dump(generation(1), path)
    site.reset(lambda request: fault if request.number in (1, 3, 5) else None)
    assert number_of(archiver.load(f"{site.url}/{path.name}")) == 1


def test_a_large_file_needs_ranges(site, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "_MOST_WITHOUT_RANGES_BYTES", 1000)
    archiver.dump(generation(1), tmp_path / NAMES["zip"])
    with pytest.raises(StorageError, match="byte ranges"):
        archiver.load(f"{site.url}/{NAMES['zip']}")


def test_what_cannot_be_done(site):
    with pytest.raises(archiver.ArchiveNotFoundError, match="/absent: there is no such"):
        archiver.load(f"{site.url}/absent?token=hush")
    with pytest.raises(UsageError, match="can only be read"):
        archiver.dump(1, f"{site.url}/run")
    with pytest.raises(UsageError, match="not written or listed"):
        archiver.Checkpoints(f"{site.url}/run").restore()
    with pytest.raises(StorageError, match="byte ranges"):
        archiver.load(f"{site.url}/partial/a.zip")


def test_headers_that_trickle_time_out(site, monkeypatch):
    monkeypatch.setattr(retries, "SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(retries, "ATTEMPTS", 2)
    with pytest.raises(StorageError, match="timed out"):
        archiver.load(f"http://{site.upstream}/slow/a.zip")


def test_a_file_that_changes_its_length_within_a_second_is_not_mixed(site, tmp_path):
    (file := tmp_path / "file").write_bytes(b"old")
    storage, path = locate(f"{site.url}/file")
    source, before = storage.open(path), file.stat()
    assert source.size() == 3
    file.write_bytes(b"newer")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(archiver.ArchiveChangedError):
        source.read(0, 3)


def test_a_server_that_does_not_answer(dead_address):
    with pytest.raises(StorageError, match="does not answer") as caught:
        archiver.load(f"http://me:hush@{dead_address}/run.zip?token=hush")
    assert "hush" not in str(caught.value) and caught.value.__cause__ is None
