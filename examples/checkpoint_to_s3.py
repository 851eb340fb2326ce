"""Save distilgpt2 to S3, and read one tensor back without fetching the rest.

    python examples/checkpoint_to_s3.py s3://my-bucket/gpt2
    scripts/with-s3 python examples/checkpoint_to_s3.py      # on a throw-away MinIO

Credentials and the endpoint are found as boto3 finds them.
"""

from __future__ import annotations

import os
import sys
import time

import torch
from transformers import AutoModelForCausalLM

import archiver

MODEL = "distilbert/distilgpt2"
TENSOR = "transformer.h.3.attn.c_proj.weight"


def main(url: str) -> None:
    weights = AutoModelForCausalLM.from_pretrained(MODEL).state_dict()
    start = time.perf_counter()
    archiver.dump({"model": weights}, url, metadata={"model": MODEL})
    print(f"saved to {url} in {time.perf_counter() - start:.1f} s")

    fetched = [0]
    with archiver.open(url) as archive:
        total = sum(store.nbytes for store in archive.stores)
        print(f"{archive.metadata}: {len(archive.stores)} stores, {total / 2**20:.0f} MiB")
        tensor = archive.load(
            select=("model", TENSOR), progress=lambda done, _: fetched.append(done)
        )
    print(f"{TENSOR}: {tuple(tensor.shape)}, {fetched[-1] / 2**20:.2f} MiB fetched")
    if not torch.equal(tensor, weights[TENSOR]):
        sys.exit("The tensor differs from the one that was saved.")
    print("It equals the one that was saved.")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(sys.argv[1])
    elif bucket := os.environ.get("ARCHIVER_TEST_S3"):
        main(f"{bucket}/gpt2")
    else:
        sys.exit(__doc__)
