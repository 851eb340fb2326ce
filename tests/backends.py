"""The back ends that the shared suites run on, with ways to reach their bytes without archiver."""

import functools
import os
import uuid

import pytest

import archiver

NAMES = {"directory": "archive", "zip": "archive.zip"}


class Local:
    """A fresh folder. Names are relative to it."""

    options = None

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
        script = "with-s3" if "S3" in variable else "with-hdfs"
        reason = f"needs the server that scripts/{script} starts ({variable} is not set)"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return os.environ[variable]


@functools.cache
def s3_client(process=None):
    import boto3

    return boto3.Session().client("s3")


class S3:
    """A fresh prefix on the MinIO of scripts/with-s3."""

    options = None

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


BACKENDS = {"local": Local, "s3": S3}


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
