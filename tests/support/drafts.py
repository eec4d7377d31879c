"""Draft models and multi-token heads for tiny models."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from workers.engine.payoff import Prices


def guess_freely(engine):
    """Whatever the clock says: a tiny draft costs as much as its model, and would rightly be left idle."""
    engine.scheduler.speculator._costs.prices = lambda rows: Prices(row=0)
    return engine


def blurred(folder, copy, share=0.1):
    """A copy of a model that agrees with it on some tokens."""
    shutil.copytree(folder, copy)
    torch.manual_seed(1)
    tensors = load_file(copy / "model.safetensors")
    tensors = {name: each + share * each.abs().mean() * torch.randn_like(each) for name, each in tensors.items()}
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def add_head(folder, layout, layers=2, hidden=64):
    """Give a checkpoint a random head, under the names that DeepSeek's or Qwen's checkpoints have."""
    torch.manual_seed(2)
    tensors, last = load_file(folder / "model.safetensors"), f".layers.{layers - 1}."
    block = {name.partition(last)[2]: each for name, each in tensors.items() if last in name}
    prefix, block_prefix, norms, projection = {
        "deepseek": (f"model.layers.{layers}.", "", ("enorm", "hnorm", "shared_head.norm"), "eh_proj"),
        "qwen": ("mtp.", "layers.0.", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"), "fc"),
    }[layout]
    head = {block_prefix + name: each + 0.1 * torch.randn_like(each) for name, each in block.items()}
    head |= {f"{name}.weight": 1 + 0.3 * torch.randn(hidden) for name in norms}
    head[f"{projection}.weight"] = 0.2 * torch.randn(hidden, 2 * hidden)
    tensors |= {prefix + name: each for name, each in head.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
