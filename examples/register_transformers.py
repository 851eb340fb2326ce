"""Archive a Hugging Face model and its tokenizer in their own formats, beside other data.

python examples/register_transformers.py
"""

import tempfile

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import archiver

MODEL = "distilbert/distilgpt2"


def save(obj: PreTrainedModel | PreTrainedTokenizerBase, folder: str) -> None:
    obj.save_pretrained(folder)


archiver.register(PreTrainedModel, save=save, load=AutoModelForCausalLM.from_pretrained)
archiver.register(PreTrainedTokenizerBase, save=save, load=AutoTokenizer.from_pretrained)


def complete(bundle: dict) -> str:
    prompt = bundle["tokenizer"](bundle["prompt"], return_tensors="pt")
    tokens = bundle["model"].generate(**prompt, max_new_tokens=8, do_sample=False)
    return bundle["tokenizer"].decode(tokens[0])


def main(path: str) -> None:
    bundle = {
        "model": AutoModelForCausalLM.from_pretrained(MODEL),
        "tokenizer": AutoTokenizer.from_pretrained(MODEL),
        "prompt": "The safest way to keep a model is",
    }
    archiver.dump(bundle, path)
    with archiver.open(path) as archive:
        print(archive.outline())

    loaded = archiver.load(path, trusted=[PreTrainedModel, PreTrainedTokenizerBase])
    before, after = complete(bundle), complete(loaded)
    print(f"before: {before!r}\nafter:  {after!r}")
    if before != after:
        raise SystemExit("the loaded model differs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(f"{folder}/bundle.zip")
