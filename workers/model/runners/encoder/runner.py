"""Runs transformers' unmodified model on a batch that is padded on the right."""

import inspect
import logging
from typing import Any

import torch
from torch import Tensor, nn

from workers.common.logs import NO_USER_TEXT
from workers.common.settings import Task
from workers.engine.encoder import Failure, JobInput
from workers.model.runners.encoder.pooling import Pooler
from workers.protocol.messages import Input

log = logging.getLogger("baton")

NOT_FINITE = "The model's output was not finite. If it runs in float16, try --dtype bfloat16 or float32."


class EncoderRunner:
    """Runs an encoder's batches. One that fails is run again an input at a time."""

    def __init__(self, model: Any, task: Task, device: torch.device, pooler: Pooler | None, pad_id: int | None) -> None:
        self.model = model
        self.task = task
        self.device = device
        self.pooler = pooler and pooler.to(device).eval()
        self.pad_id = pad_id
        self._takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        model.config.get_text_config().use_cache = False  # a decoder would keep KV that nothing reads

    def run(self, batch: list[JobInput]) -> list[bytes | Failure]:
        try:
            return self._run(batch)
        except torch.AcceleratorError:
            raise  # the device is in an unknown state, so the process must end
        except Exception as error:
            if len(batch) == 1:
                log.exception("The model failed on an input of %d tokens", batch[0].length, extra=NO_USER_TEXT)
                return [Failure(f"The model failed with {type(error).__name__}. The worker's log has the details.")]
        # Out of memory, or one input that the model rejects. By now the error has let go of its tensors.
        return [output for item in batch for output in self.run([item])]

    @torch.inference_mode()
    def forward(self, inputs: list[Input]) -> Tensor:
        """In float32: vectors [B, dimensions], logits [B, labels], or for a tagger logits [B, T, labels]."""
        width = max(len(each.ids) for each in inputs)

        def padded(rows: list[list[int]], filler: int) -> Tensor:
            return torch.tensor([row + [filler] * (width - len(row)) for row in rows], device=self.device)

        mask = padded([[1] * len(each.ids) for each in inputs], 0)
        arguments = {"input_ids": padded([each.ids for each in inputs], self._filler(inputs)), "attention_mask": mask}
        if self._takes_types and any(each.types for each in inputs):
            arguments["token_type_ids"] = padded([each.types for each in inputs], 0)
        output = self.model(**arguments)[0]
        result: Tensor = output.float() if self.pooler is None else self.pooler(output.to(self.device), mask)
        return result

    def _filler(self, inputs: list[Input]) -> int:
        """A decoder with a classifier reads the last token that isn't its config's pad id, and many have none."""
        filler = self.pad_id
        if filler is None:
            filler = min(set(range(len(inputs) + 1)) - {each.ids[-1] for each in inputs})
        self.model.config.get_text_config().pad_token_id = filler
        return filler

    @torch.inference_mode()
    def _run(self, batch: list[JobInput]) -> list[bytes | Failure]:
        outputs = self.forward([item.input for item in batch]).cpu()
        return [self._finish(item, output) for item, output in zip(batch, outputs, strict=True)]

    def _finish(self, item: JobInput, output: Tensor) -> bytes | Failure:
        if self.task == "tag":
            output = output[: item.length]
        if not output.isfinite().all():
            return Failure(NOT_FINITE)
        if self.task == "tag":
            scores, labels = output.softmax(-1).max(-1)
            output = torch.stack([labels.float(), scores], dim=-1)
        elif self.pooler and (dimensions := item.job.request.dimensions):
            output = output[:dimensions]
            if self.pooler.normalizes:
                output = nn.functional.normalize(output, dim=-1)
        return output.numpy().astype("<f4").tobytes()
