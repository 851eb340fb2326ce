"""What is particular to HDFS, by its own protocol and by WebHDFS."""

import itertools
import os
import sys
from contextlib import suppress
from urllib.parse import urlsplit

import numpy as np
import pytest

import archiver
from archiver.errors import AccessError, MissingLibraryError, StorageError, UsageError
from archiver.storage import locate, retries, webhdfs
from tests import backends
from tests.container.generations import generation, number_of
from tests.helpers import MIB, python
from tests.storage.proxy import CUT, HOLD, LOSE, TRICKLE, Answer, Proxy, Refuse

both_clients = pytest.mark.parametrize("backend", ["hdfs", "webhdfs"], indirect=True)


def test_both_clients_and_the_default_file_system_reach_one_archive():
    native, web = backends.Hdfs(), backends.WebHdfs()
    archiver.dump(generation(1), native.url("run"), storage_options={"dfs.blocksize": MIB})
    assert number_of(archiver.load(f"hdfs://{native.folder}/run")) == 1
    assert number_of(archiver.load(web.root.replace(web.folder, f"{native.folder}//run/"))) == 1
    assert native.client.get_file_info(f"{native.folder}/run/version").blocksize == MIB


@both_clients
@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("12:30", None, "no colon"),
        ("run?delegation=hush", None, "query string"),
        ("run", {"colour": "hush"}, "no key 'colour'"),
    ],
)
def test_bad_input(backend, name, options, complaint):
    with pytest.raises(UsageError, match=complaint) as caught:
        archiver.dump(1, backend.url(name), storage_options=options)
    assert "hush" not in str(caught.value)


@both_clients
def test_a_parent_that_is_a_file(backend):
    backend.write("file", b"mine")
    with pytest.raises(StorageError, match="parent of the path is a file") as caught:
        archiver.dump(1, backend.url("file/run"))
    assert "org.apache" not in str(caught.value)


@both_clients
def test_another_user_is_denied(backend, monkeypatch):
    archiver.dump(1, backend.url("run"))
    monkeypatch.setenv("HADOOP_USER_NAME", "guest")
    with pytest.raises(AccessError, match="user=guest"):
        archiver.dump(2, backend.url("run"))
    assert archiver.load(backend.url("run")) == 1


def test_a_namenode_that_does_not_answer(dead_address):
    # In a process of its own, since hdfs-native goes on trying.
    script = """
        import sys, archiver
        from archiver.storage import retries
        retries.SILENCE_SECONDS = retries.FIRST_PAUSE_SECONDS = 0.002
        for scheme in ("hdfs", "webhdfs"):
            try:
                archiver.load(f"{scheme}://{sys.argv[1]}/run")
            except archiver.ArchiveError as error:
                print(error)
    """
    lines = python(script, dead_address).stdout.splitlines()
    assert len(lines) == 2
    assert all(f"://{dead_address}/run" in line and "does not answer" in line for line in lines)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_and_is_told_how_to_write():
    def load():
        assert archiver.load(url) == 1
        with pytest.raises(archiver.ArchiveNotFoundError):
            archiver.load(f"{url}-absent")
        with pytest.raises(UsageError, match="forkserver"):
            archiver.dump(2, url)

    url = backends.Hdfs().url("run")
    archiver.dump(1, url)
    child = backends.Backend.processes.Process(target=load, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "hdfs_native", None)
    with pytest.raises(MissingLibraryError, match=r"object-archiver\[hdfs\]"):
        archiver.load("hdfs://127.0.0.1:9/run")


@pytest.mark.parametrize(
    ("node", "fault"),
    [("NameNode", LOSE), ("DataNode", LOSE), ("DataNode", CUT), ("DataNode", Refuse(503, "Busy"))],
    ids=["namenode-lost-reply", "lost-reply", "cut-body", "503"],
)
def test_one_fault_at_any_webhdfs_request_goes_unnoticed(node, fault, monkeypatch):
    monkeypatch.setattr(webhdfs, "PIECE_BYTES", MIB)
    place = backends.Place(backends.WebHdfs(), "zip")
    address = urlsplit(os.environ["ARCHIVER_TEST_WEBHDFS"]).netloc
    with Proxy(f"http://{address}") as proxy:

        def reroute(url):
            netloc = urlsplit(url).netloc
            if (netloc == address) != (node == "NameNode"):
                return url
            proxy.upstream = netloc
            return url.replace(netloc, urlsplit(proxy.url).netloc, 1)

        place.options = {"data_proxy": reroute}
        place.dump(None)
        for number in itertools.count(1):
            unused = proxy.once(fault, lambda request, n=number: request.number == n)
            original = np.arange(MIB // 4) + number
            place.dump(original)
            assert (place.load() == original).all()
            if unused:
                break
    assert number > 4
    assert place.backend.files() == [place.name]


def test_a_gateway_that_ignores_rename_options_loses_nothing(monkeypatch):
    """HttpFS renames as a NameNode does when it is given no option."""
    send = webhdfs.WebHdfsStorage.send

    def without_options(*arguments, renameoptions=None, **query):
        return send(*arguments, **query)

    monkeypatch.setattr(webhdfs.WebHdfsStorage, "send", without_options)
    place = backends.Place(backends.WebHdfs(), "directory")
    place.dump(1)
    before = place.backend.files()
    with pytest.raises(StorageError, match="gateway cannot replace"):
        place.dump(2)

    monkeypatch.setattr(webhdfs.WebHdfsStorage, "prepare_replace", lambda *_: None)  # As in a race.
    with pytest.raises(archiver.ConflictError):
        place.dump(3)
    assert place.load() == 1 and place.backend.files() == before


@pytest.fixture
def gateway():
    """A proxy before the NameNode. Its `data` stands before the DataNode, with the same faults."""
    root = backends.WebHdfs().root
    with Proxy(root) as proxy, Proxy(root) as proxy.data:

        def reroute(url):
            netloc = urlsplit(url).netloc
            chosen = proxy if netloc == proxy.upstream else proxy.data
            chosen.upstream = netloc
            return url.replace(netloc, urlsplit(chosen.url).netloc, 1)

        proxy.data.reset(lambda request: proxy.fault(request))
        proxy.options = {"data_proxy": reroute}
        yield proxy


PAGES = [Answer("<html>Wait</html>"), Answer("<html>Gone</html>", 404), Answer('{"login": true}')]


@pytest.mark.parametrize("operation", ["LISTSTATUS", "GETFILESTATUS", "OPEN"])
def test_a_gateways_page_is_not_a_fresh_start(gateway, operation, monkeypatch):
    monkeypatch.setattr(retries, "ATTEMPTS", 2)
    archiver.Checkpoints(url := backends.WebHdfs().url("run")).save(1, "state")
    for page in PAGES:
        gateway.reset(lambda request, p=page: p if f"op={operation}" in request.query else None)
        with pytest.raises(StorageError):
            archiver.Checkpoints(url, storage_options=gateway.options).restore()


@pytest.mark.parametrize("page", [PAGES[0], Answer("")], ids=["page", "empty"])
def test_a_gateways_page_is_not_a_commit(gateway, page):
    place = backends.Place(backends.WebHdfs(), "zip")
    gateway.reset(lambda request: page if "op=RENAME" in request.query else None)
    with pytest.raises(StorageError, match="gateway"):
        archiver.dump(1, place.url, storage_options=gateway.options)


def test_a_listing_that_trickles_is_fetched_again(gateway, monkeypatch):
    archiver.Checkpoints(url := backends.WebHdfs().url("run")).save(1, "state")
    monkeypatch.setattr(retries, "SILENCE_SECONDS", 1)
    gateway.once(TRICKLE, lambda request: "op=LISTSTATUS" in request.query)
    storage, path = locate(url, gateway.options)
    assert list(storage.entries(path)) == ["step-00000001"] and len(gateway.requests) > 1


def test_late_webhdfs_requests_undo_nothing(gateway, monkeypatch):
    def fault(request):
        if request.size > MIB and not gateway.data.held:
            return HOLD  # The first piece of a part.
        if "op=RENAME" in request.query and "manifest" in request.query and not gateway.held:
            return HOLD
        if "op=RENAME" in request.query and "version" in request.query:
            statuses.extend(gateway.deliver())  # The commit comes again as the version is staged.

    monkeypatch.setattr(webhdfs, "PIECE_BYTES", MIB)
    url, original, statuses = backends.WebHdfs().url("a"), np.arange(9 * MIB // 8), []
    gateway.reset(fault)
    archiver.dump(original, url, storage_options=gateway.options)
    with suppress(ConnectionError):  # The DataNode may refuse before it has read the body.
        gateway.data.deliver()

    assert statuses == [404] and len(gateway.data.held) == 1
    assert (archiver.load(url) == original).all()
