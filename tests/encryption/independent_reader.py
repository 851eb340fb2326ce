"""Decrypt by docs/format.md alone: python independent_reader.py ARCHIVE.zip KEY > STORES"""

import json
import subprocess
import sys
import zipfile
from base64 import b64decode

import xxhash
import zstandard
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

files = zipfile.ZipFile(sys.argv[1])
manifest = json.loads(files.read("manifest.json"))
encrypted, layout = manifest["content"]["encrypted"], manifest["layout"]
assert manifest["content"]["requires"] == ["encryption"] and encrypted["version"] == 1

wrapped = b64decode(manifest["recipients"][0]["age"])
archive_key = subprocess.check_output(["age", "--decrypt", "-i", sys.argv[2]], input=wrapped)
commitment, inner_key = (
    HKDF(SHA256(), 32, None, info).derive(archive_key)
    for info in (b"archiver key commitment 1", b"archiver inner manifest 1")
)
assert commitment.hex() == encrypted["commitment"]
inner = json.loads(AESGCM(inner_key).decrypt(bytes(12), b64decode(encrypted["data"]), None))

outer_chunks = manifest["content"]["stream"] + manifest["content"]["stores"][0]["chunks"]
places = layout["stream"] + layout["stores"][0]
records = inner["content"]["stream"] + [c for s in inner["content"]["stores"] for c in s["chunks"]]
chunks = []
for (size, _), (part, offset), (key, tag, compression), record in zip(
    outer_chunks, places, inner["chunks"], records, strict=True
):
    stored = files.read(layout["parts"][part][0])[offset : offset + size]
    data = AESGCM(b64decode(key)).decrypt(bytes(12), stored + b64decode(tag), None)
    chunks.append(zstandard.decompress(data) if compression == "zstd" else data)
    assert xxhash.xxh3_128_hexdigest(chunks[-1]) == record[1]
sys.stdout.buffer.write(b"".join(chunks[len(layout["stream"]) :]))
