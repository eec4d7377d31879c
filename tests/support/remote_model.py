"""A model as repositories ship them: its own attention, the older name for the cache, and a weight read directly."""

import torch
import torch.nn.functional as F
from torch import nn
from transformers import DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class ToyConfig(PreTrainedConfig):
    model_type = "toy"

    def __init__(self, vocab_size=384, hidden_size=32, num_hidden_layers=2, seq_length=512, breaks_on=None, **rest):
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.num_hidden_layers = num_hidden_layers
        self.seq_length = seq_length
        self.breaks_on = breaks_on  # a token that makes it raise, halfway through its layers
        super().__init__(**rest)


class ToyAttention(nn.Module):
    def __init__(self, width, index):
        super().__init__()
        self.index = index
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x, cache, attention_mask):
        query, key, value = self.qkv(F.layer_norm(x, x.shape[-1:]))[:, None].chunk(3, -1)
        if cache is not None:
            key, value = cache.update(key, value, self.index)
        count, length = query.shape[2], key.shape[2]
        visible = torch.ones(count, length, dtype=torch.bool, device=x.device).tril(length - count)
        if attention_mask is not None:
            visible = visible & attention_mask[:, None, None].bool()
        seen = (query @ key.mT / 8).masked_fill(~visible, -1e9).softmax(-1) @ value
        return x + self.out(seen[:, 0]) / self.out.weight.norm(dim=1)


class ToyForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = ToyConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embed_positions = nn.Embedding(config.seq_length, config.hidden_size)
        self.layers = nn.ModuleList(ToyAttention(config.hidden_size, at) for at in range(config.num_hidden_layers))
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.4)

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, use_cache=False, **rest):
        cache = DynamicCache() if use_cache and past_key_values is None else past_key_values
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
        x = self.embed_tokens(input_ids) + self.embed_positions(position_ids)
        for layer in self.layers:
            x = layer(x, cache, attention_mask)
            if self.config.breaks_on is not None and (input_ids == self.config.breaks_on).any():
                raise IndexError("a token that I can't read")
        return CausalLMOutputWithPast(logits=self.lm_head(x), past_key_values=cache)
