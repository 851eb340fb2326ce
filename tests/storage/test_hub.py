"""`hf://`, with the real client, against a stand-in for the Hub on loopback."""

import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest

import archiver
from archiver import foreign
from archiver.errors import StorageError
from tests.helpers import MIB


class Handler(BaseHTTPRequestHandler):
    """Serves the repository `me/model`. Commit number n is the folder `server.commits[n]`."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"{}", code=None):
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.server.calls += 1
        self.reply(200, b"[]")

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.calls += path.startswith("/api/")
        if fault := hub.fault(path):
            return self.reply(*fault)
        found = re.fullmatch(r"(?:/api/models)?/me/model(?:/(\w+)/(\w+)/?(.*))?", path)
        if not found:
            return self.reply(404, code="RepoNotFound")
        action, revision, name = found.groups("")
        number = len(hub.commits) - 1 if revision in ("", "main") else int(revision)
        root = hub.commits[number]
        if action == "resolve":
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            with open(root / name, "rb") as file:
                file.seek(first)
                data = file.read(last - first + 1)
            hub.sent += len(data)
            hub.after_read()
            return self.reply(206, data)
        if action != "tree":
            return self.reply(200, json.dumps({"id": "me/model", "sha": f"{number:040}"}).encode())
        if not (root / name).is_dir():
            return self.reply(404, code="EntryNotFound")
        listing = [
            {
                "type": "directory" if child.is_dir() else "file",
                "path": str(child.relative_to(root)),
                "oid": str(child.stat().st_ino),
                "size": child.stat().st_size,
            }
            for child in (root / name).iterdir()
        ]
        self.reply(200, json.dumps(listing).encode())


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The client can reach nothing but the stand-in: not by a proxy, nor by an open connection."""
    from huggingface_hub import close_session, constants

    def only_loopback(host, *arguments, real=socket.getaddrinfo, **options):
        assert host == "127.0.0.1", f"the client was about to leave for {host}"
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)  # It has sockets of its own.
    close_session()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        server.commits, server.calls, server.sent = [tmp_path / "0"], 0, 0
        server.after_read, server.fault = lambda: None, lambda path: None
        server.options = {"storage_options": {"endpoint": endpoint, "token": False}}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        close_session()


def test_a_read_is_of_one_commit_and_takes_few_calls(hub, tmp_path):
    for number in (0, 1):
        (folder := tmp_path / str(number)).mkdir()
        for shard in "ab":
            arrays = {f"{shard}{n}": np.full(MIB // 4, number, "u1") for n in range(12)}
            foreign.write(arrays, folder / f"{shard}.safetensors")
        places = {f"{shard}{n}": f"{shard}.safetensors" for shard in "ab" for n in range(12)}
        (folder / "m.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    def push():
        hub.commits[1:] = [tmp_path / "1"]

    hub.after_read = push
    loaded = archiver.load("hf://me/model/m.safetensors.index.json", **hub.options)
    assert {int(tensor[-1]) for tensor in loaded.values()} == {0} and len(loaded) == 24
    assert hub.calls < 12 and hub.sent < 7 * MIB
    assert archiver.load("hf://me/model/b.safetensors", select="b0", **hub.options)[0] == 1


def test_a_reader_of_checkpoints_sees_a_push(hub, tmp_path):
    for number in (0, 1):
        archiver.Checkpoints(tmp_path / f"{number}/run", durable=False).save(number, "state")
    checkpoints = archiver.Checkpoints("hf://me/model/run", **hub.options)
    assert checkpoints.restore() == (0, "state")
    hub.commits.append(tmp_path / "1")
    assert checkpoints.restore() == (1, "state")

    assert archiver.Checkpoints("hf://me/model/other", **hub.options).restore() is None
    with pytest.raises(StorageError, match="no repository"):
        archiver.Checkpoints("hf://me/misspelt/run", **hub.options).restore()


def test_a_failure_is_not_taken_for_a_missing_or_damaged_step(hub, tmp_path):
    def restored(word, reply, times):
        replies = [reply] * times
        hub.fault = lambda path: replies.pop() if replies and re.search(word, path) else None
        return archiver.Checkpoints("hf://me/model/run", **hub.options).restore()

    for number in (1, 2):
        archiver.Checkpoints(tmp_path / "0/run", durable=False).save(number, number)
    for word in ("2/manifest.json", "2/w-"):
        with pytest.raises(StorageError, match="a gateway"):
            restored(f"resolve.*{word}", (200, b"<html>Wait</html>"), 99)
    with pytest.raises(StorageError, match="no repository"):
        restored("revision/0", (401, b"{}", "RepoNotFound"), 99)
    assert restored("revision/0", (401, b"{}", "RepoNotFound"), 1) == (2, 2)
