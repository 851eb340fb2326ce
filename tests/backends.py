"""The back ends that the shared suites run on, with ways to reach their bytes without archiver."""

import functools
import multiprocessing
import os
import uuid

import pytest

import archiver
from tests.processes import FORK_SERVER

NAMES = {"directory": "archive", "zip": "archive.zip"}


class Backend:
    """A fresh folder. Names are relative to it."""

    options = None
    processes = multiprocessing.get_context("fork")
    """Starts processes that can use the back end."""
    stride = 1
    """A suite that goes through every call of a dump takes one in so many, to save time."""


class Local(Backend):
    def __init__(self, tmp_path):
        self.root = tmp_path / "backend"
        self.root.mkdir()

    def url(self, name):
        return str(self.root / name)

    def files(self):
        found = (path for path in self.root.rglob("*") if path.is_file())
        return sorted(path.relative_to(self.root).as_posix() for path in found)

    def read(self, name):
        return (self.root / name).read_bytes()

    def write(self, name, data):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(data)

    def remove(self, name):
        (self.root / name).unlink()


def server(variable):
    """Return the URL of a test server. Without it the test is left out, or in CI it fails."""
    if variable not in os.environ:
        script = "with-" + variable.rpartition("_")[2].lower().removeprefix("web")
        reason = f"needs the server that scripts/{script} starts ({variable} is not set)"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return os.environ[variable]


@functools.cache
def s3_client(process=None):
    import boto3

    return boto3.Session().client("s3")


class S3(Backend):
    """On the MinIO of scripts/with-s3."""

    def __init__(self, tmp_path=None):
        self.bucket = server("ARCHIVER_TEST_S3").removeprefix("s3://")
        self.prefix = f"{uuid.uuid4().hex}/"

    @property
    def client(self):
        return s3_client(os.getpid())

    def url(self, name):
        return f"s3://{self.bucket}/{self.prefix}{name}"

    def files(self):
        lister = self.client.get_paginator("list_objects_v2")
        pages = lister.paginate(Bucket=self.bucket, Prefix=self.prefix)
        keys = (file["Key"] for page in pages for file in page.get("Contents", ()))
        return sorted(key.removeprefix(self.prefix) for key in keys)

    def read(self, name):
        return self.client.get_object(Bucket=self.bucket, Key=self.prefix + name)["Body"].read()

    def write(self, name, data):
        self.client.put_object(Bucket=self.bucket, Key=self.prefix + name, Body=bytes(data))

    def remove(self, name):
        self.client.delete_object(Bucket=self.bucket, Key=self.prefix + name)

    def uploads(self):
        """Return the keys of unfinished multipart uploads."""
        found = self.client.list_multipart_uploads(Bucket=self.bucket).get("Uploads", ())
        return [upload["Key"] for upload in found if upload["Key"].startswith(self.prefix)]


class Hdfs(Backend):
    """On the HDFS of scripts/with-hdfs."""

    variable = "ARCHIVER_TEST_HDFS"
    processes = FORK_SERVER
    stride = 4

    def __init__(self, tmp_path=None):
        self.root = f"{server(self.variable)}/{uuid.uuid4().hex}"
        self.folder = "/" + self.root.split("/", 3)[3]

    @property
    def client(self):
        import hdfs_native

        return hdfs_native.Client()

    def url(self, name):
        return f"{self.root}/{name}"

    def files(self):
        try:
            found = list(self.client.list_status(self.folder, recursive=True))
        except FileNotFoundError:
            return []
        return sorted(f.path.removeprefix(f"{self.folder}/") for f in found if not f.isdir)

    def read(self, name):
        file = self.client.read(f"{self.folder}/{name}")
        return file.read() if len(file) else b""

    def write(self, name, data):
        self.remove(name)
        with self.client.create(f"{self.folder}/{name}") as file:
            file.write(bytes(data))

    def remove(self, name):
        self.client.delete(f"{self.folder}/{name}")


class WebHdfs(Hdfs):
    variable = "ARCHIVER_TEST_WEBHDFS"
    processes = Backend.processes


class Fsspec(Local):
    """The generic back end, on the one fsspec file system that processes share with no server."""

    def url(self, name):
        return f"local://{self.root / name}"


@functools.cache
def azure_container(process=None):
    from azure.storage.blob import BlobServiceClient

    login = os.environ["AZURE_STORAGE_CONNECTION_STRING"]
    return BlobServiceClient.from_connection_string(login).create_container(uuid.uuid4().hex)


class Azure(Backend):
    """On the Azurite of scripts/with-azure. It is slow, so only `on_azure_too` brings it in."""

    processes = FORK_SERVER
    stride = 13

    def __init__(self, tmp_path=None):
        self.endpoint = server("ARCHIVER_TEST_AZURE")
        self.client, self.prefix = azure_container(os.getpid()), f"{uuid.uuid4().hex}/"

    def url(self, name):
        return f"az://{self.client.container_name}/{self.prefix}{name}"

    def files(self):
        names = self.client.list_blob_names(name_starts_with=self.prefix)
        return sorted(name.removeprefix(self.prefix) for name in names)

    def read(self, name):
        return self.client.download_blob(self.prefix + name).readall()

    def write(self, name, data):
        self.client.upload_blob(self.prefix + name, bytes(data), overwrite=True)

    def remove(self, name):
        self.client.delete_blob(self.prefix + name)


BACKENDS = {"local": Local, "s3": S3, "hdfs": Hdfs, "webhdfs": WebHdfs, "fsspec": Fsspec}
ALL = {**BACKENDS, "azure": Azure}
on_azure_too = pytest.mark.parametrize("backend", ALL, indirect=True)


class Place:
    def __init__(self, backend, container):
        self.backend, self.container, self.name = backend, container, NAMES[container]
        self.url, self.options = backend.url(self.name), backend.options

    def dump(self, obj, **options):
        archiver.dump(obj, self.url, storage_options=self.options, **options)

    def load(self, **options):
        return archiver.load(self.url, storage_options=self.options, **options)

    def open(self):
        return archiver.open(self.url, storage_options=self.options)

    def snapshot(self):
        return {name: self.backend.read(name) for name in self.backend.files()}
