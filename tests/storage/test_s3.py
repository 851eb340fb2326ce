"""What is particular to S3: its options, permissions, limits and request counts."""

import json
import os
import uuid
from datetime import datetime, timedelta, timezone

import numpy as np
import pytest
import torch

import archiver
from archiver.errors import AccessError, StorageError, UsageError
from archiver.storage import locate
from archiver.storage.s3 import upload
from tests import backends
from tests.container.generations import generation, number_of
from tests.helpers import MIB
from tests.storage.proxy import HIDE, Refuse

ANONYMOUS = {"anon": True}


@pytest.fixture
def public(s3):
    """Move `s3` to a new bucket. Return a function that grants actions in it to everyone."""
    s3.bucket = f"public-{uuid.uuid4().hex}"
    s3.client.create_bucket(Bucket=s3.bucket)

    def grant(*actions):
        bucket = f"arn:aws:s3:::{s3.bucket}"
        statements = [
            {
                "Effect": "Allow",
                "Principal": {"AWS": ["*"]},
                "Action": [f"s3:{action}"],
                "Resource": [bucket if action == "ListBucket" else f"{bucket}/*"],
            }
            for action in actions
        ]
        policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
        s3.client.put_bucket_policy(Bucket=s3.bucket, Policy=policy)

    return grant


@pytest.fixture
def keys(s3, monkeypatch):
    """Take the server's keys out of the environment, and return them."""
    assert s3.client
    found = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return found


def profile(name, key, secret):
    return f"[{name}]\naws_access_key_id={key}\naws_secret_access_key={secret}\n"


def test_the_three_schemes_name_one_archive(s3):
    archiver.dump("value", s3.url("run/").replace("s3:", "s3a:"))
    for scheme in ("s3", "s3n", "S3"):
        assert archiver.load(s3.url("run").replace("s3:", f"{scheme}:")) == "value"


def test_an_archive_at_the_root_of_a_bucket(s3, public):
    with pytest.raises(archiver.ArchiveNotFoundError):
        archiver.load(f"s3://{s3.bucket}")
    for number in (1, 2):
        archiver.dump(number, f"s3://{s3.bucket}")
        assert archiver.load(f"s3://{s3.bucket}/") == number


def test_credentials_from_options_and_profiles(s3, keys, tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text(profile("team", *keys))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    arguments = {"aws_access_key_id": keys[0], "aws_secret_access_key": keys[1]}
    for number, options in enumerate(
        [
            {"key": keys[0], "secret": keys[1], "token": None, "endpoint_url": endpoint},
            {"profile": "team", "config_kwargs": {"s3": {"addressing_style": "path"}}},
            {"client_kwargs": {**arguments, "endpoint_url": endpoint}},
        ]
    ):
        archiver.dump(number, s3.url("run"), storage_options=options)
        assert archiver.load(s3.url("run"), storage_options=options) == number


def test_credentials_that_rotate_under_a_client(s3, proxy, keys, tmp_path, monkeypatch):
    file = tmp_path / "credentials"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    storage_options = {"endpoint_url": proxy.url}
    # The server has one key, so the dump begins with a key that only the proxy answers for.
    file.write_text(profile("default", "old", "old"))

    def fault(request):
        if "Credential=old/" in request.headers["authorization"]:
            file.write_text(profile("default", *keys))
            return Refuse(400, "ExpiredToken")

    proxy.reset(fault)
    archiver.dump(generation(1), s3.url("run"), storage_options=storage_options)
    assert "Credential=old/" in proxy.requests[0].headers["authorization"]
    assert number_of(archiver.load(s3.url("run"))) == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_open_archive_survives_a_fork(direct):
    def read(archive):
        for _ in range(5):
            assert number_of(archive.load()) == 1

    direct.dump(generation(1))
    with direct.open() as archive:
        children = [backends.S3.processes.Process(target=read, args=(archive,)) for _ in range(2)]
        for child in children:
            child.start()
        read(archive)
        for child in children:
            child.join()
    assert [child.exitcode for child in children] == [0, 0]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"acess_key": "x"}, r"no key 'acess_key'.*endpoint_url"),
        ({"key": "x"}, "both 'key' and 'secret'"),
        ({"client_kwargs": "x"}, "must be a dict"),
        ({"anon": "no"}, "must be a bool"),
        ({"client_kwargs": {"colour": 1}}, "colour"),
        ({"config_kwargs": {"colour": 1}}, "colour"),
        ({"profile": "absent"}, "absent"),
        ({"endpoint_url": "no address"}, "Invalid endpoint"),
        ({"s3_additional_kwargs": {"Colour": 1}}, "Colour"),
        ("text", "must be a dict"),
    ],
)
def test_bad_options(s3, options, complaint):
    with pytest.raises(UsageError, match=complaint):
        archiver.dump(1, s3.url("run"), storage_options=options)


@pytest.mark.parametrize(
    "url",
    [
        "s3://",
        "s3:///key",
        "s3://id:hus/h@bucket/key",
        "s3://bucket/key?token=hush",
        "s3://a b/key",
    ],
)
def test_bad_urls(s3, url):
    with pytest.raises(UsageError) as caught:
        archiver.load(url)
    assert "hus" not in str(caught.value)


def message(error, action, url, **options):
    with pytest.raises(error) as caught:
        action(url, storage_options=options)
    text = str(caught.value)
    assert text.startswith(f"{url}: ") and "hush" not in text and "?" not in text
    assert caught.value.__cause__ is None
    return text


def dump_one(url, **options):
    archiver.dump(1, url, **options)


@pytest.mark.parametrize("action", [archiver.load, dump_one])
def test_each_way_to_be_refused_has_its_message(s3, keys, action):
    url, good = s3.url("run"), {"key": keys[0], "secret": keys[1]}
    refused = AccessError
    assert "no credentials" in message(refused, action, url)
    assert "credentials are wrong" in message(refused, action, url, key="hush", secret="hush")
    assert "credentials are wrong" in message(refused, action, url, key=keys[0], secret="hush")
    assert "access denied" in message(refused, action, url, anon=True)
    assert "no bucket 'absent'" in message(StorageError, action, "s3://absent/run", **good)
    assert "no such archive" in message(archiver.ArchiveNotFoundError, archiver.load, url, **good)


def test_an_endpoint_that_does_not_answer(s3, dead_address):
    options = {"endpoint_url": f"http://{dead_address}", "key": "hush", "secret": "hush"}
    for action in (archiver.load, dump_one):
        text = message(StorageError, action, s3.url("run"), **options)
        assert f"{dead_address} does not answer" in text


def test_reading_needs_only_get_object(s3, public, proxy, container):
    public("GetObject")
    writer, reader = backends.Place(s3, container), backends.Place(s3, container)
    reader.options = {**ANONYMOUS, "endpoint_url": proxy.url}
    proxy.reset(lambda request: HIDE)
    with pytest.raises(AccessError, match="missing, or access denied"):
        reader.load()

    writer.dump(generation(1))
    assert number_of(reader.load()) == 1
    with reader.open() as archive:
        archive.verify()
        writer.dump(generation(2))
        with pytest.raises(archiver.ArchiveChangedError):
            archive.load()
    assert {request.method for request in proxy.requests} == {"GET"}


def test_a_writer_that_may_not_delete_commits_with_a_warning(s3, public):
    public("GetObject", "PutObject", "ListBucket")
    archiver.dump(generation(1), s3.url("run"), storage_options=ANONYMOUS)
    with pytest.warns(UserWarning, match=r"was saved.*s3:DeleteObject"):
        archiver.dump(generation(2), s3.url("run"), storage_options=ANONYMOUS)
    assert number_of(archiver.load(s3.url("run"))) == 2


def test_a_zip_loads_from_a_presigned_url(s3, proxy):
    import boto3

    def signed(name, seconds=60):
        where = {"Bucket": s3.bucket, "Key": s3.prefix + name}
        return signer.generate_presigned_url("get_object", where, ExpiresIn=seconds)

    signer = boto3.client("s3", endpoint_url=proxy.url)
    archiver.dump(generation(1), s3.url("run 1+é.zip"))
    assert number_of(archiver.load(signed("run 1+é.zip"))) == 1
    assert {request.method for request in proxy.requests} == {"GET"}

    for url in (signed("absent.zip"), signed("run 1+é.zip", -60)):
        with pytest.raises(AccessError, match="missing, or access denied") as caught:
            archiver.load(url)
        assert url.partition("?")[0] in str(caught.value) and "Signature" not in str(caught.value)


def test_additional_arguments_reach_every_object(direct, s3, small_pieces):
    extras = {"StorageClass": "REDUCED_REDUNDANCY", "Metadata": {"team": "vision"}}
    direct.options = {"s3_additional_kwargs": extras}
    direct.dump(generation(1, large=1, items=2 * MIB))
    assert number_of(direct.load()) == 1
    for name in s3.files():
        head = s3.client.head_object(Bucket=s3.bucket, Key=s3.prefix + name)
        assert (head["StorageClass"], head["Metadata"]["team"]) == ("REDUCED_REDUNDANCY", "vision")


@pytest.mark.parametrize("asked", [False, True])
def test_a_custom_endpoint_gets_checksums_only_when_asked(proxy, proxied, asked, small_pieces):
    if asked:  # As Amazon's own endpoints get them.
        proxied.options["config_kwargs"] = {"request_checksum_calculation": "when_supported"}
    proxied.dump(generation(1, large=1, items=2 * MIB))
    assert number_of(proxied.load()) == 1
    puts = [request.headers for request in proxy.requests if request.method == "PUT"]
    assert {"x-amz-checksum-crc32" in put or "x-amz-trailer" in put for put in puts} == {asked}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_pieces_are_equal(proxy, proxied, compression, small_pieces):
    original = np.random.default_rng(0).integers(0, 200, 23 * MIB + 5, "u1")
    proxied.dump(original, compression=compression)
    pieces = {
        int(request.query.partition("partNumber=")[2].partition("&")[0]): request.size
        for request in proxy.requests
        if "partNumber" in request.query
    }
    del pieces[max(pieces)]
    assert list(pieces.values()) == [5 * MIB] * 4
    assert (proxied.load() == original).all()


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_pieces_grow_to_fit_a_size_that_is_known(direct, compression, small_pieces, monkeypatch):
    monkeypatch.setattr(upload, "MOST_PIECES", 3)
    original = np.random.default_rng(0).integers(0, 256, 24 * MIB, "u1")
    direct.dump(original, compression=compression)
    assert (direct.load() == original).all()


@pytest.mark.parametrize(("container", "compression"), [("zip", ...), ("directory", None)])
def test_pieces_grow_to_fit_a_copy(direct, tmp_path, compression, small_pieces, monkeypatch):
    monkeypatch.setattr(upload, "MOST_PIECES", 2)
    original = np.ones(11 * MIB, "u1")
    archiver.dump(original, tmp_path / "a", compression=None if compression else "zstd")
    archiver.copy(tmp_path / "a", direct.url, compression=compression)
    assert (direct.load() == original).all()


def test_a_zip_of_unknown_size_has_a_limit(s3, small_pieces, monkeypatch):
    monkeypatch.setattr(upload, "MOST_PIECES", 3)
    with (
        pytest.raises(StorageError, match=r"GiB on S3.*format='directory'"),
        archiver.Pickler(s3.url("run.zip")) as pickler,
    ):
        for _ in range(20):
            pickler.dump(np.zeros(2 * MIB, "u1"))
    assert s3.files() == s3.uploads() == []


def test_listing_and_deleting_go_past_a_thousand_keys(s3, proxy):
    archiver.dump(1, s3.url("run1"))
    folder = next(name for name in s3.files() if "/w-" in name).rpartition("/")[0]
    for number in range(1010):
        s3.write(f"{folder}/{number}.bin", b"")
    archiver.dump(2, s3.url("run1"), storage_options={"endpoint_url": proxy.url})

    assert len(s3.files()) == 3
    assert sum(request.query == "delete" for request in proxy.requests) == 2


def test_twenty_thousand_small_tensors_take_few_requests(proxy, proxied):
    state = {f"layer{n}": torch.full((1024,), float(n)) for n in range(20_000)}
    proxied.dump(state)
    assert len(proxy.requests) <= 40
    proxy.reset()
    assert proxied.load()["layer19999"][-1] == 19_999
    assert len(proxy.requests) <= 40
    proxy.reset()
    proxied.open().close()
    assert len(proxy.requests) <= (4 if proxied.container == "zip" else 2)


def test_a_look_and_one_tensor_take_few_requests(proxy, proxied):
    state = {n: torch.full((MIB // 4 if n != 7 else 4 * MIB,), float(n)) for n in range(64)}
    proxied.dump(state, metadata={"step": 3})
    proxy.reset()
    with proxied.open() as archive:
        assert archive.metadata == {"step": 3}
    assert len(proxy.requests) <= 2

    proxy.reset()
    assert torch.equal(proxied.load(select=7), state[7])
    assert len(proxy.requests) <= 5
    assert sum(request.reply_size for request in proxy.requests) < 17 * MIB


def test_abandoned_uploads_are_found_under_their_own_path(s3):
    for name in ("run1", "run1/w/0.bin", "run10/w/0.bin"):
        s3.client.create_multipart_upload(Bucket=s3.bucket, Key=s3.prefix + name)
    storage, path = locate(s3.url("run1"))
    found = storage.abandoned_uploads(path)

    assert [storage.url(each.name) for each in found] == [s3.url("run1"), s3.url("run1/w/0.bin")]
    for each in found:
        assert abs(datetime.now(timezone.utc) - each.started) < timedelta(hours=1)
        each.abort()
        each.abort()
    assert s3.uploads() == [f"{s3.prefix}run10/w/0.bin"]


class TestCopyOnTheServer:
    @pytest.fixture
    def copy(self, proxy, proxied, s3):
        def run(**options):
            proxy.requests.clear()
            target = s3.url(f"copy-{proxied.name}")
            both = {"source_options": proxied.options, "target_options": proxied.options}
            archiver.copy(proxied.url, target, **both, **options)
            self.sent = sum(request.size for request in proxy.requests)
            self.received = sum(request.reply_size for request in proxy.requests)
            return target

        return run

    @pytest.mark.parametrize("piece", [5 * MIB, 256 * MIB], ids=["in-pieces", "whole"])
    def test_the_bulk_does_not_travel(self, direct, copy, piece, small_pieces, monkeypatch):
        monkeypatch.setattr(upload, "COPY_PIECE_BYTES", piece)
        direct.dump(generation(1, items=3 * MIB), metadata={"step": 1})
        reports = []
        target = copy(progress=lambda *report: reports.append(report))
        assert self.sent + self.received < MIB // 4
        assert reports[-1][0] == reports[-1][1] > 24 * MIB

        direct.dump(generation(2))
        with archiver.open(target) as archive:
            assert (number_of(archive.load()), archive.metadata) == (1, {"step": 1})

    def test_damage_shows_in_a_new_copy_and_replaces_no_archive(self, direct, copy, s3):
        direct.dump(generation(1))
        good = direct.snapshot()
        name = max(good, key=lambda name: len(good[name]))
        damaged = good[name].replace(b"\1\0\0\0" * 99, bytes(396), 1)
        s3.write(name, damaged)
        with pytest.raises(archiver.CorruptArchiveError, match="digest"):
            archiver.load(copy())

        s3.write(name, good[name])
        target = copy()
        assert self.sent < MIB // 4
        s3.write(name, damaged)
        with pytest.raises(archiver.CorruptArchiveError, match=r"\['large'\]"):
            copy()
        assert number_of(archiver.load(target)) == 1

    def test_a_server_that_will_not_copy_gets_the_bytes(self, direct, copy, proxy):
        direct.dump(generation(1))
        denied = Refuse(403, "AccessDenied")
        proxy.reset(lambda request: denied if "x-amz-copy-source" in request.headers else None)
        assert number_of(archiver.load(copy())) == 1
        assert self.sent > 2 * MIB

    def test_a_change_of_compression_goes_through_the_client(self, direct, copy):
        direct.dump(generation(1))
        with archiver.open(copy(compression="zstd")) as archive:
            assert sum(store.stored_nbytes for store in archive.stores) < MIB // 4
            assert number_of(archive.load()) == 1


def test_a_copy_on_the_server_gets_the_tags_that_were_asked_for(s3):
    archiver.dump(generation(1), s3.url("a.zip"))
    tagged = {"s3_additional_kwargs": {"Tagging": "keep=yes"}}

    archiver.copy(s3.url("a.zip"), s3.url("b.zip"), target_options=tagged)

    tags = s3.client.get_object_tagging(Bucket=s3.bucket, Key=f"{s3.prefix}b.zip")["TagSet"]
    assert tags == [{"Key": "keep", "Value": "yes"}]
