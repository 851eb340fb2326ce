"""The objects that several benchmarks save."""

from __future__ import annotations

from typing import Any

import torch

from benchmarks.harness import GIB


def tensors(count: int = 64, total_bytes: int = GIB) -> dict[str, torch.Tensor]:
    seed = torch.randn(total_bytes // count // 4, generator=torch.Generator().manual_seed(0))
    return {f"layer{index}.weight": seed + index for index in range(count)}


def small_tensors() -> dict[str, torch.Tensor]:
    return tensors(20_000, 20_000 * 4096)


def gpt2() -> Any:
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def gpt2_checkpoint() -> dict[str, Any]:
    """distilgpt2 and its AdamW, after one step."""
    model = gpt2()
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.arange(32).reshape(2, 16)
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def flat(value: Any) -> dict[str, torch.Tensor]:
    """Return the tensors in nested dicts as safetensors takes them: flat, and none tied."""
    found: dict[int, tuple[str, torch.Tensor]] = {}

    def visit(node: Any, name: str) -> None:
        if isinstance(node, torch.Tensor):
            found.setdefault(node.data_ptr(), (name, node))
        elif isinstance(node, dict):
            for key, child in node.items():
                visit(child, f"{name}/{key}")

    visit(value, "")
    return dict(found.values())
