"""The back ends that the shared suites run on, with ways to reach their bytes without archiver."""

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


BACKENDS = {"local": Local}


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
