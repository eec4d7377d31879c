"""`--split tensor`: which slice of each tensor a rank holds, decided from a model without weights.

transformers' `tp_plan` names the linear layers to cut by their outputs (colwise) and by their inputs (rowwise).
Attention is cut between heads, so shares may be uneven. Experts are cut along their inner width, and the embeddings
and the head along the vocabulary. Whatever else there is, every rank holds whole.
"""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workers.model import experts

PROJECTIONS = {"q_proj": "colwise", "k_proj": "colwise", "v_proj": "colwise", "o_proj": "rowwise"}
ALIGNMENTS = (32, 8)  # int4 has groups of 32, and fast products want multiples of 8


class NotSplittable(Exception):
    """The model can't be split by tensor. The message says why."""


class Cut(NamedTuple):
    """The runs of a tensor that a rank keeps, along one dimension."""

    dimension: int
    runs: tuple[range, ...]

    def of(self, tensor: Tensor) -> Tensor:
        """A copy, which reads no more of a mapped file than it keeps."""
        return torch.cat([tensor.narrow(self.dimension, run.start, len(run)) for run in self.runs], self.dimension)

    def share(self, tensor: Tensor) -> float:
        return sum(map(len, self.runs)) / tensor.shape[self.dimension]


class Heads(NamedTuple):
    """A rank's heads in one attention module."""

    queries: range
    kv: range
    kv_share: float


@dataclass
class RankPlan:
    """One rank's share of a model. Keys are the names of parameters and modules."""

    tokens: range  # of the vocabulary
    cuts: dict[str, Cut] = field(default_factory=dict)
    summed: list[str] = field(default_factory=list)  # the modules whose outputs are added up over the ranks
    heads: dict[str, Heads] = field(default_factory=dict)


def plan_rank(model: Any, rank: int, size: int) -> RankPlan:
    """Raises NotSplittable."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not (isinstance(embedding, nn.Embedding) and type(head) is nn.Linear):
        raise NotSplittable("its embeddings or its head are not plain tables")
    if (vocabulary := len(head.weight)) != len(embedding.weight):
        raise NotSplittable("its embeddings and its head differ in their vocabulary")
    each = -(-vocabulary // size)
    plan = RankPlan(range(rank * each, min(vocabulary, (rank + 1) * each)))
    decoder = set(model.get_decoder().modules())  # a vision tower never runs
    styles, mixtures = dict(model.tp_plan or {}), experts.find(model)
    for name, module in model.named_modules(remove_duplicate=False):
        if module in (embedding, head):
            _cut_outputs(plan, name, module, plan.tokens)
        elif module in decoder and name in mixtures:
            _cut_experts(plan, name, module, rank, size)
        elif module in decoder:
            linears = [key for key, child in module.named_children() if isinstance(child, nn.Linear)]
            general = re.sub(r"\.\d+(?=\.|$)", ".*", name)
            stated = {key: styles[f"{general}.{key}"] for key in linears if f"{general}.{key}" in styles}
            if other := next((key for key, style in stated.items() if style not in ("colwise", "rowwise")), None):
                raise NotSplittable(f"transformers' plan for it has {other} as {stated[other]}, which Baton lacks")
            if stated:
                (_cut_attention if "q_proj" in stated else _cut_mlp)(plan, name, module, stated, rank, size)
    if not plan.heads:
        raise NotSplittable("transformers has no plan (`tp_plan`) for splitting its attention")
    return plan


def share_heads(queries: int, kv: int, rank: int, size: int) -> Heads:
    """Whole groups of queries with their KV head. With fewer KV heads than ranks, some ranks share a group."""
    group = queries // kv
    if kv >= size:
        own = _part(kv, rank, size)
        return Heads(_scaled(own, group), own, len(own) / kv)
    head, sharers = next((head, _part(size, head, kv)) for head in range(kv) if rank in _part(size, head, kv))
    if -(-size // kv) > group:
        raise NotSplittable(f"it has only {queries} attention heads")
    return Heads(
        _shifted(_part(group, rank - sharers.start, len(sharers)), head * group), range(head, head + 1), 1 / kv
    )


def _cut_attention(plan: RankPlan, name: str, module: Any, stated: dict[str, str], rank: int, size: int) -> None:
    width = getattr(module, "head_dim", None)
    if stated != PROJECTIONS or not width or module.q_proj.out_features != module.o_proj.in_features:
        raise NotSplittable("its attention is not made of plain query, key, value and output projections")
    _refuse_others(name, module, stated, alike=(1, width))  # a norm that all heads share stays whole
    heads = share_heads(module.q_proj.out_features // width, module.k_proj.out_features // width, rank, size)
    plan.heads[name] = heads
    for key, own in (("q_proj", heads.queries), ("k_proj", heads.kv), ("v_proj", heads.kv)):
        _cut_outputs(plan, f"{name}.{key}", getattr(module, key), _scaled(own, width))
    _cut_inputs(plan, f"{name}.o_proj", _scaled(heads.queries, width))


def _cut_mlp(plan: RankPlan, name: str, module: Any, stated: dict[str, str], rank: int, size: int) -> None:
    layers = {key: getattr(module, key) for key in stated}
    widths = {each.out_features if stated[key] == "colwise" else each.in_features for key, each in layers.items()}
    if len(widths) > 1 or len(stated) < 2 or list(stated.values()).count("rowwise") != 1:
        raise NotSplittable(f"{name} is neither plain attention nor a plain MLP")
    if getattr(module, "activation_sparsity", 0):  # as in Gemma 3n
        raise NotSplittable("its MLPs take a mean over their whole width")
    _refuse_others(name, module, stated, alike=(1,))
    own = _aligned_part(widths.pop(), rank, size)
    for key, layer in layers.items():
        if stated[key] == "colwise":
            _cut_outputs(plan, f"{name}.{key}", layer, own)
        else:
            _cut_inputs(plan, f"{name}.{key}", own)


def _cut_experts(plan: RankPlan, name: str, module: Any, rank: int, size: int) -> None:
    """Every rank has a slice of every expert, so the load is even whichever are chosen."""
    plain = module.has_gate and module.is_concatenated and not (module.is_transposed or module.has_post_expert_norm)
    if not plain or {key for key, _ in module.named_parameters()} != {"gate_up_proj", "down_proj"}:
        raise NotSplittable("its experts are not plain gated MLPs")
    width = module.down_proj.shape[2]
    own = _aligned_part(width, rank, size)
    plan.cuts[f"{name}.gate_up_proj"] = Cut(1, (own, _shifted(own, width)))
    plan.cuts[f"{name}.down_proj"] = Cut(2, (own,))
    plan.summed.append(name)


def _cut_outputs(plan: RankPlan, name: str, module: nn.Module, own: range) -> None:
    plan.cuts |= {key: Cut(0, (own,)) for key, _ in module.named_parameters(name, recurse=False)}


def _cut_inputs(plan: RankPlan, name: str, own: range) -> None:
    plan.cuts[f"{name}.weight"] = Cut(1, (own,))
    plan.summed.append(name)


def _refuse_others(name: str, module: nn.Module, stated: dict[str, str], alike: tuple[int, ...]) -> None:
    for key, parameter in module.named_parameters():
        if key.partition(".")[0] not in stated and parameter.numel() not in alike:
            raise NotSplittable(f"Baton doesn't know how to divide {name}.{key}")


def _aligned_part(width: int, rank: int, size: int) -> range:
    """In the largest units that leave the shares about equal."""
    if width < size:
        raise NotSplittable(f"one of its MLPs is only {width} wide")
    fair = (
        each for each in ALIGNMENTS if width % (each * size) == 0 or (width % each == 0 and width > 8 * each * size)
    )
    unit = next(fair, 1)
    return _scaled(_part(width // unit, rank, size), unit)


def _part(count: int, index: int, parts: int) -> range:
    """The first is never the larger, which suits rank 0: it samples too."""
    return range(count * index // parts, count * (index + 1) // parts)


def _scaled(run: range, factor: int) -> range:
    return range(run.start * factor, run.stop * factor)


def _shifted(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)
