"""What other servers and their gateways do, played by the proxy in front of MinIO."""

import os
import warnings

import numpy as np
import pytest

import archiver
from archiver.checkpoints import Every, Latest
from archiver.errors import AccessError, StorageError
from archiver.federation import Federation, Party
from archiver.storage import locate, retries
from tests.container.generations import generation, number_of
from tests.storage.proxy import CUT, HIDE, HOLD, TRICKLE, Answer, Refuse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PAGE = "<html><body>maintenance</body></html>"


@pytest.fixture
def options(proxy):
    return {"storage_options": {"endpoint_url": proxy.url}}


def ceph(request):
    if '"' in request.headers.get("if-match", ""):
        return Refuse(412, "PreconditionFailed")


def test_a_server_that_refuses_quoted_etags(proxy, proxied):
    proxy.reset(ceph)
    for number in (1, 2, 3):
        proxied.dump(generation(number))
        assert number_of(proxied.load()) == number
    conditions = [r.headers.get("if-match") for r in proxy.requests if r.commits]
    assert conditions[-1] and len(conditions) <= 4


@pytest.mark.parametrize("container", ["directory"])
def test_such_a_server_still_shows_a_true_conflict(proxy, proxied, direct):
    direct.dump(generation(1))
    rival = [generation(3)]
    proxy.reset(lambda r: (r.commits and rival and direct.dump(rival.pop())) or ceph(r))
    with pytest.raises(archiver.ConflictError):
        proxied.dump(generation(2))
    assert number_of(direct.load()) == 3


@pytest.mark.parametrize("container", ["zip"])
@pytest.mark.parametrize("refusal", [Refuse(400, "InvalidRequest"), Refuse(412, "Failed"), None])
def test_the_last_writer_of_a_zip_wins_whatever_the_server(proxy, proxied, direct, refusal):
    def fault(request):
        if request.commits and rival:
            direct.dump(rival.pop())
        return refusal if {"if-match", "if-none-match"} & set(request.headers) else None

    rival = [generation(3)]
    proxy.reset(fault)
    proxied.dump(generation(2))
    assert not rival and number_of(direct.load()) == 2


@pytest.mark.parametrize("cold", ["/", ".bin"], ids=["all", "large files"])
def test_a_step_in_glacier(proxy, s3, options, cold):
    def run():
        return archiver.Checkpoints(s3.url("run"), [Latest(2), Every(10)], **options)

    def freeze(*steps):
        def fault(request):
            path = request.headers.get("x-amz-copy-source", request.path)
            reads = request.method == "GET" or path != request.path
            if reads and cold in path and any(f"step-000000{step}/" in path for step in steps):
                return Refuse(403, "InvalidObjectState")

        proxy.reset(fault)

    # Without its manifest, a step's time is known only to the second. A mark would lose to the
    # module's own.
    warnings.filterwarnings("ignore", "step 1. cannot be read")
    for step in (10, 11, 12):
        run().save(step, np.full(1 << 18, step))
    freeze(10)
    assert run().restore()[0] == 12
    run().save(13, np.full(1 << 18, 13))
    assert run().steps() == [10, 12, 13]
    with pytest.raises(StorageError, match="archival storage class"):
        run().load(10)
    freeze(10, 13)
    with pytest.warns(UserWarning, match="step 13 .*archival storage class"):
        assert run().restore()[0] == 12
    freeze(10, 12, 13)
    with pytest.raises(StorageError, match="archival storage class"):
        run().restore()
    run().save(14, np.full(1 << 18, 13))
    assert run().restore()[0] == 14


@pytest.mark.parametrize("page", [Answer(PAGE), Answer(""), Answer("Down", 404), Answer(PAGE, 404)])
def test_a_gateway_s_page_is_never_a_fresh_start(proxy, s3, options, page):
    archiver.Checkpoints(s3.url("run")).save(1, "state")
    for when in (lambda r: True, lambda r: "list-type" in r.query, lambda r: not r.query):
        proxy.reset(lambda request, when=when: page if when(request) else None)
        with pytest.raises(archiver.ArchiveError):
            archiver.Checkpoints(s3.url("run"), **options).restore()


def test_a_gateway_s_passing_404_does_not_make_a_step_damaged(proxy, s3, options):
    def fault(request):
        """The outage begins at the first read of a part, and lasts for two requests."""
        if failed == [1] or (not failed and request.path.endswith(".bin")):
            failed.append(1)
            return Answer(PAGE, 404)

    failed = []
    for step in (1, 2):
        archiver.Checkpoints(s3.url("run")).save(step, np.full(1 << 17, step))
    proxy.reset(fault)
    assert archiver.Checkpoints(s3.url("run"), **options).restore()[0] == 2
    assert len(failed) == 2


def test_a_gateway_s_page_is_never_a_commit(proxy, proxied, direct):
    direct.dump(generation(1))
    proxy.reset(lambda request: Answer(PAGE) if request.commits else None)
    with pytest.raises(StorageError, match="not S3's"):
        proxied.dump(generation(2))
    assert number_of(direct.load()) == 1


@pytest.mark.parametrize("first", [False, True], ids=["overwrite", "first"])
def test_a_late_commit_undoes_no_later_one(proxy, proxied, direct, first):
    if not first:
        direct.dump(generation(0))
    proxy.once(HOLD, lambda request: request.commits)
    for number in (1, 2):
        proxied.dump(generation(number))
    assert proxy.deliver() == [412] and number_of(direct.load()) == 2


@pytest.mark.parametrize("container", ["zip"])
def test_a_late_copy_undoes_no_later_write(proxy, proxied, direct, s3):
    archiver.dump(generation(1), s3.url("source.zip"))
    proxy.once(HOLD, lambda request: request.commits)
    both = {"source_options": proxied.options, "target_options": proxied.options}
    archiver.copy(s3.url("source.zip"), proxied.url, **both)
    assert any("x-amz-copy-source" in request.headers for request in proxy.requests)
    direct.dump(generation(2))
    assert proxy.deliver() == [404] and number_of(direct.load()) == 2


def assert_late_delete_would_fail(proxy, s3):
    """This MinIO ignores a condition on a delete, so check it as Amazon would."""
    ((request, _),) = proxy.held
    now = s3.client.head_object(Bucket=s3.bucket, Key=s3.prefix + s3.files()[0])
    assert request.headers["if-match"].strip('"') not in ("", now["ETag"].strip('"'))


@pytest.mark.parametrize("format", ["directory", "zip"])
def test_a_late_delete_removes_no_later_step(proxy, s3, options, format):
    run = archiver.Checkpoints(s3.url("run"), Latest(1), format=format, **options)
    run.save(1, 1)
    proxy.once(HOLD, lambda r: r.method == "DELETE" and r.path.endswith(("01", "manifest.json")))
    run.save(2, 2)
    assert run.steps() == [2]
    run.save(1, "again")
    assert_late_delete_would_fail(proxy, s3)


def test_a_late_delete_removes_no_later_message(proxy, s3, options):
    party = Party("a", 1)
    federation = Federation(s3.url("box"), "job", party, **options)
    proxy.once(HOLD, lambda request: request.method == "DELETE")
    federation.remote(1, "name", "tag", [party])
    assert federation.get("name", "tag", [party]) == [1]
    federation.remote(2, "name", "tag", [party])
    assert_late_delete_would_fail(proxy, s3)


def test_a_server_that_refuses_conditions_on_deletes(proxy, s3, options):
    def fault(request):
        if request.method == "DELETE" and "if-match" in request.headers:
            return Refuse(501, "NotImplemented")

    proxy.reset(fault)
    run = archiver.Checkpoints(s3.url("run"), Latest(1), **options)
    for step in (1, 2):
        run.save(step, step)
    assert run.steps() == [2]


def test_a_reset_in_the_body_of_an_error(proxy, proxied):
    unused = proxy.once(CUT, lambda request: request.method == "GET" and not request.query)
    proxied.dump(generation(1))
    assert not unused and number_of(proxied.load()) == 1


def test_a_body_that_trickles_is_fetched_again(proxy, proxied, monkeypatch):
    proxied.dump(array := np.arange(1 << 18))
    proxied.load()  # The client now exists, and keeps its own timeout.
    monkeypatch.setattr(retries, "SILENCE_SECONDS", 0.2)
    unused = proxy.once(TRICKLE, lambda request: "range" in request.headers)
    assert np.array_equal(proxied.load(), array) and not unused


def test_a_listing_that_trickles_is_fetched_again(proxy, s3, monkeypatch):
    s3.write("folder/file", b"text")
    storage, path = locate(s3.url("folder"), {"endpoint_url": proxy.url})
    monkeypatch.setattr(retries, "SILENCE_SECONDS", 0.2)
    proxy.once(TRICKLE, lambda request: True)
    assert storage.entries(path) == {"file": 4} and len(proxy.requests) > 1


def test_a_server_that_throttles_from_the_start_gets_every_retry(proxy, proxied, monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_CONTACT_SECONDS", 0)
    proxy.reset(lambda r: Refuse(503, "SlowDown") if r.number < retries.ATTEMPTS else None)
    proxied.dump(generation(1))
    assert number_of(proxied.load()) == 1


def test_a_denial_gives_its_reason_and_no_secret(proxy, proxied):
    key = os.environ["AWS_ACCESS_KEY_ID"]
    reason = f"{key} (AKIA{'X' * 16}) may not perform kms:Decrypt on https://a/b?Signature=hush now"
    proxy.reset(lambda request: Refuse(403, "AccessDenied", reason))
    with pytest.raises(AccessError, match="kms:Decrypt on https://a/b now") as raised:
        proxied.dump(1)
    assert key not in str(raised.value) and "AKIA" not in str(raised.value)


def test_credentials_that_may_list_only_a_prefix(proxy, proxied, s3, options):
    proxy.reset(lambda request: HIDE)
    with pytest.raises(archiver.ArchiveNotFoundError):
        proxied.load()
    proxied.dump(generation(1))
    assert number_of(proxied.load()) == 1
    s3.write("run/step-00000001/notes", b"not a step")
    assert archiver.Checkpoints(s3.url("run"), **options).restore() is None


def test_the_options_of_s3fs(proxy, proxied):
    login = {"username": "AWS_ACCESS_KEY_ID", "password": "AWS_SECRET_ACCESS_KEY"}
    proxied.options |= {name: os.environ[variable] for name, variable in login.items()}
    proxied.options |= {"requester_pays": True, "use_ssl": False, "default_fill_cache": False}
    proxied.dump(generation(1))
    assert number_of(proxied.load()) == 1
    assert {r.headers.get("x-amz-request-payer") for r in proxy.requests} == {"requester"}
