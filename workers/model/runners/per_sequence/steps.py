"""One forward pass with a sequence's own cache, with the inputs that `generate()` would give the model."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from workers.common.errors import StartupError
from workers.engine.step import Slot
from workers.model.transfer import upload

CACHE_NAMES = ("cache", "past_key_values", "state")  # much remote code still has the second, and RWKV the third


@dataclass
class State:
    """What is kept between steps, for one sequence or, merged, for several."""

    cache: Any = None
    seen: int = 0  # how many of the decoder's tokens the cache holds
    ids: Tensor | None = None  # [sequences, seen]: those tokens, which `generate()` shows the model at every step
    encoded: Tensor | None = None  # [sequences, prompt length, width]: an encoder's output
    encoded_mask: Tensor | None = None


class Stepper:
    """Calls one model as `generate()` would."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model = model
        self.device = device
        self.has_encoder: bool = model.config.is_encoder_decoder
        self._arguments = set(inspect.signature(model.forward).parameters)
        self._prepared_as = _cache_name(model.prepare_inputs_for_generation)
        self._passed_as = _cache_name(model.forward)
        self._start = _decoder_start(model) if self.has_encoder else None
        self._encoder_output = BaseModelOutput
        self._positions_as = "decoder_position_ids" if self.has_encoder else "position_ids"
        self.takes_positions = self._positions_as in self._arguments

    def decoder_tokens(self, slot: Slot) -> list[int]:
        """An encoder-decoder's prompt goes to its encoder, and the answer follows a start token."""
        if self._start is None:
            return slot.tokens
        return [self._start, *slot.tokens[len(slot.request.prompt) :]]

    def begin(self, prompt: list[int], cached: bool) -> State:
        state = State(self._new_cache() if cached else None)
        if self.has_encoder:
            ids = upload([prompt], self.device, np.int64)
            state.encoded_mask = torch.ones_like(ids)
            output = self.model.get_encoder()(input_ids=ids, attention_mask=state.encoded_mask, return_dict=True)
            state.encoded, self._encoder_output = output.last_hidden_state, type(output)
        return state

    def step(self, state: State, tokens: list[list[int]], rows: list[int], cached: bool) -> Tensor:
        """Feed the tokens that the state hasn't seen. Shorter sequences are padded on the left.

        `rows` count back from the end, so -1 is the last token. Returns [sequences * rows, vocabulary].
        """
        length = max(map(len, tokens))
        new = length - state.seen
        ids = upload([each[len(each) - new :] for each in tokens], self.device, np.int64)
        if state.seen and state.ids is not None:
            ids = torch.cat([state.ids, ids], 1)
        padding = upload([[length - len(each)] for each in tokens], self.device, np.int64)
        positions = torch.arange(length, device=self.device) - padding
        mask = (positions >= 0).long()

        given: dict[str, Any] = {"attention_mask": mask, "use_cache": cached}
        if state.cache is not None:
            given[self._prepared_as] = state.cache
        if self.has_encoder:
            given["attention_mask"] = state.encoded_mask
            given["encoder_outputs"] = self._encoder_output(last_hidden_state=state.encoded)
            if len(set(map(len, tokens))) > 1:
                given["decoder_attention_mask"] = mask
        if self.takes_positions:
            given[self._positions_as] = positions.clamp(min=0)
        if picks_rows := "logits_to_keep" in self._arguments:
            given["logits_to_keep"] = 1 if rows in ([], [-1]) else torch.tensor(rows, device="cpu")

        inputs = self.model.prepare_inputs_for_generation(
            ids, next_sequence_length=new if state.seen else None, is_first_iteration=not state.seen, **given
        )
        if "cache" in inputs:
            inputs[self._passed_as] = inputs.pop("cache")
        output = self.model(**inputs | {"return_dict": True})
        if cached:  # most models return their cache, and some only update it
            state.cache = next((value for name, value in output.items() if name in CACHE_NAMES), state.cache)
        state.seen, state.ids = (0, None) if state.cache is None else (length, ids)

        logits: Tensor = output.logits
        if rows in ([], [-1]):
            return logits[:, -1] if rows else logits[0, :0]
        if picks_rows and logits.shape[1] == len(rows):
            return logits[0]
        if logits.shape[1] != new:
            raise ValueError("this model gives no logits for the tokens of a prompt")
        return logits[0, torch.tensor(rows, device="cpu")]

    def _new_cache(self) -> Any:
        if not self.model._supports_default_dynamic_cache():
            return None  # the model makes its own
        config = self.model.config.get_text_config(decoder=True)
        with self.device:  # an empty cache holds a few counters, which transformers makes on the default device
            cache = DynamicCache(config=config)
            # Cross-attention sees the whole prompt, whatever window the config gives the decoder.
            return EncoderDecoderCache(cache, DynamicCache()) if self.has_encoder else cache


def _cache_name(function: Any) -> str:
    return next((name for name in CACHE_NAMES if name in inspect.signature(function).parameters), "cache")


def _decoder_start(model: Any) -> int:
    stated = model.generation_config
    start = stated.bos_token_id if stated.decoder_start_token_id is None else stated.decoder_start_token_id
    if not isinstance(start, int):
        raise StartupError("This encoder-decoder names no start token. Set decoder_start_token_id in its config.")
    return start
