"""Build distilgpt2 with no weights, fill it straight from S3, and let it write.

    python examples/fill_from_s3.py s3://my-bucket/gpt2
    scripts/with-s3 python examples/fill_from_s3.py      # on a throw-away MinIO

It first saves the pretrained weights at that URL. Credentials and the endpoint are found as boto3
finds them.
"""

from __future__ import annotations

import os
import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import archiver

MODEL = "distilbert/distilgpt2"
PROMPT = "The best way to keep a large model safe is"


def publish(url: str, tokens: torch.Tensor) -> torch.Tensor:
    """Save the pretrained model, and return its logits for some tokens."""
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    archiver.dump(model.state_dict(), url)
    return model(tokens).logits


@torch.no_grad()
def main(url: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    expected = publish(url, prompt.input_ids)

    with torch.device("meta"):  # The parameters have shapes, and no memory yet.
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL)).eval()
    start = time.perf_counter()
    archiver.load_into(model, url)  # Add device="cuda" to fill it on a GPU.
    size = sum(each.nbytes for each in model.parameters())
    print(f"filled {size / 2**20:.0f} MiB in {time.perf_counter() - start:.1f} s")

    if model.lm_head.weight is not model.transformer.wte.weight:
        sys.exit("The embedding and the head are no longer tied.")
    if not torch.allclose(model(prompt.input_ids).logits, expected):
        sys.exit("The logits differ from those of the pretrained model.")
    print("The logits are those of the pretrained model, and the tied weights are still tied.")
    written = model.generate(**prompt, max_new_tokens=8, pad_token_id=tokenizer.eos_token_id)
    print(tokenizer.decode(written[0]))

    with archiver.open(url) as archive:
        rows = archive.lazy("transformer.wte.weight")[prompt.input_ids[0]]
    print(f"The prompt's embeddings, read without the rest of the table: {tuple(rows.shape)}")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(sys.argv[1])
    elif bucket := os.environ.get("ARCHIVER_TEST_S3"):
        main(f"{bucket}/distilgpt2")
    else:
        sys.exit(__doc__)
