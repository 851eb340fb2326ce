"""What is particular to Azure, on Azurite. The proxy plays a gateway and late requests."""

import os

import pytest

import archiver
from archiver.checkpoints import Latest
from archiver.errors import StorageError
from archiver.storage import locate, retries
from tests import backends
from tests.storage.proxy import HOLD, LOSE, Answer, Proxy


@pytest.fixture
def azure():
    return backends.Azure()


@pytest.fixture
def gateway(azure):
    with Proxy(azure.endpoint) as proxy:
        login = os.environ["AZURE_STORAGE_CONNECTION_STRING"]
        proxy.options = {"connection_string": login.replace(azure.endpoint, proxy.url)}
        yield proxy


def test_a_misspelt_container_is_not_a_fresh_start(azure):
    with pytest.raises(StorageError, match="no container 'misspelt'"):
        archiver.Checkpoints("az://misspelt/run").restore()
    assert archiver.Checkpoints(azure.url("run")).restore() is None


def test_a_gateways_page_is_not_a_fresh_start(azure, gateway, monkeypatch):
    monkeypatch.setattr(retries, "ATTEMPTS", 2)
    archiver.Checkpoints(azure.url("run")).save(1, "state")
    checkpoints = archiver.Checkpoints(azure.url("run"), storage_options=gateway.options)
    for status in (200, 404):
        for word in ("comp=list", "manifest.json"):
            page = Answer("<html><body>Please wait</body></html>", status)
            gateway.reset(lambda request, p=page, w=word: p if w in request.target else None)
            with pytest.raises(StorageError, match="not Azure"):
                checkpoints.restore()
    gateway.reset()
    assert checkpoints.restore() == (1, "state")


def test_a_late_or_repeated_delete_spares_a_newer_file(azure, gateway):
    storage, path = locate(azure.url("message"), gateway.options)
    azure.write("message", b"first")
    gateway.once(HOLD, lambda request: request.method == "DELETE")
    storage.delete_current(path, lambda: True)
    assert azure.files() == []
    azure.write("message", b"second")
    assert gateway.deliver() == [412]

    def refill_before_the_retry(request):
        if request.method == "DELETE":
            return azure.write("message", b"third") if not azure.files() else LOSE

    gateway.reset(refill_before_the_retry)
    storage.delete_current(path, lambda: True)
    assert azure.read("message") == b"third"


def test_a_late_commit_undoes_nothing(azure, gateway):
    """The commit is a copy, and its source is gone by the time that a dump returns."""

    def hold_a_twin(request):
        if "x-ms-copy-source" in request.headers:
            gateway.held.append((request, b""))

    gateway.reset(hold_a_twin)
    archiver.dump("old", azure.url("a.zip"), storage_options=gateway.options)
    archiver.dump("new", azure.url("a.zip"))
    assert gateway.held and min(gateway.deliver()) >= 400
    assert archiver.load(azure.url("a.zip")) == "new"


def test_the_folder_of_a_pruned_step_is_removed(azure):
    """With a hierarchical namespace, a folder shows as an empty blob with this mark."""
    checkpoints = archiver.Checkpoints(azure.url("run"), keep=Latest(1))
    checkpoints.save(1, 1)
    for folder in {name.rpartition("/")[0] for name in azure.files()}:
        azure.client.upload_blob(azure.prefix + folder, b"", metadata={"hdi_isfolder": "true"})
    checkpoints.save(2, 2)
    assert {name.split("/")[1] for name in azure.files()} == {"step-00000002"}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on_with_its_parents_checkpoints(azure):
    def restore():
        assert checkpoints.restore() == (1, "state")

    (checkpoints := archiver.Checkpoints(azure.url("run"))).save(1, "state")
    child = backends.Backend.processes.Process(target=restore, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
    restore()
