"""Tiny random vision models with their processors, and pictures to show them."""

import base64
import importlib
import io
import json

import numpy as np
import torch
from PIL import Image as Picture
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.architectures import DELTA_NET, GEMMA_4, MIXED, QWEN_EXPERTS, VISION
from tests.support.engines import request, start_service
from tests.support.models import TINY
from tests.support.tokenizers import sentencepiece_tokenizer
from workers.model.vision.processor import load_processor
from workers.protocol.messages import Image

# Like most, this template prints a tool's result only if it is a string.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:{{ '\\n' }}"
    "{% if message.content is string or message.role == 'tool' %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}assistant:"
)
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
QWEN = {"image_token": "<|image_pad|>", "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
QWEN_PIXELS = ("qwen2_vl.Qwen2VL", {"patch_size": 16, "size": {"shortest_edge": 64**2, "longest_edge": 256**2}})
GEMMA = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
LONG = {"max_position_embeddings": 8192}  # so that windowed layers get a pool of their own
GRID = {"head_dim": 16, "rope_parameters": {"mrope_section": [4, 2, 2], "partial_rotary_factor": 1, "rope_theta": 100}}

# fmt: off
FAMILIES = {  # config, special tokens, what the template prints, the image processor, and the processor's settings
    "qwen3_5": (
        {"text_config": TINY | DELTA_NET | GRID, "vision_config": QWEN_TOWER},
        QWEN, "<|vision_start|><|image_pad|><|vision_end|>", QWEN_PIXELS, {},
    ),
    "qwen3_vl": (
        {"text_config": TINY | GRID, "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
        QWEN, "<|vision_start|><|image_pad|><|vision_end|>", QWEN_PIXELS, {},
    ),
    "gemma3": (
        {"text_config": TINY | MIXED | LONG, "vision_config": VISION | {"image_size": 40, "patch_size": 8},
         "mm_tokens_per_image": 25},
        GEMMA, "<start_of_image>", ("gemma3.Gemma3", {"size": {"height": 40, "width": 40}}), {"image_seq_length": 25},
    ),
    "gemma4": (
        {"text_config": TINY | GEMMA_4 | {"use_bidirectional_attention": "vision"},
         "vision_config": VISION | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4}},
        GEMMA | {"audio_token": "<audio>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
        "<image_soft_token>", ("gemma4.Gemma4", {"patch_size": 4, "max_soft_tokens": 70}), {},
    ),
    "mistral3": (
        {"text_config": TINY | {"head_dim": 16}, "vision_config": VISION | {"image_size": 96, "patch_size": 8}},
        {"image_token": "[IMG]", "break_token": "[IMG_BREAK]", "end_token": "[IMG_END]"}, "[IMG]",
        ("pixtral.Pixtral", {"size": {"longest_edge": 96}, "patch_size": 8}),
        {"patch_size": 8, "spatial_merge_size": 2},
    ),
}
# fmt: on
MIXTURE = {"text_config": TINY | DELTA_NET | GRID | QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}}
VARIANTS = {"qwen3_5_moe": (FAMILIES["qwen3_5"][0] | MIXTURE, *FAMILIES["qwen3_5"][1:])}


def save_seeing(folder, model_type, seed=0, **text):
    """Returns the model, with eager attention, and its processor."""
    config, tokens, printed, (pixels, options), settings = (FAMILIES | VARIANTS)[model_type]
    tokenizer = sentencepiece_tokenizer(TEMPLATE.replace("IMAGE", printed), as_gpt2=model_type == "qwen3_5_moe")
    tokenizer.save_pretrained(folder)
    tokenizer = type(tokenizer).from_pretrained(folder, extra_special_tokens=tokens)
    tokenizer.add_tokens(list(tokens.values()), special_tokens=True)
    tokenizer.add_tokens(["\n\n", "\n\n\n"])
    tokenizer.pad_token = tokenizer.unk_token
    tokenizer.save_pretrained(folder)
    family, name = pixels.split(".")
    file = importlib.import_module(f"transformers.models.{family}.image_processing_pil_{family}")
    getattr(file, f"{name}ImageProcessorPil")(**options).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(settings))

    ids = {"image_token_id": tokenizer.convert_tokens_to_ids(tokens["image_token"])}
    rest = {"initializer_range": 0.2, "tie_word_embeddings": False}
    rest["text_config"] = config["text_config"] | text
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, **json.loads(json.dumps(config | ids | rest)))
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if "multi_modal_projector" in name:  # Gemma 3's begins as zeros
            weight.data.normal_(0, 0.5)
    model.save_pretrained(folder)
    return model, load_processor(folder, model_type)


def picture(seed, size=(150, 100)):
    return Picture.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)).resize(size)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def own_inputs(processor, messages, pictures):
    """What transformers makes of a chat."""
    text = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return processor(text=[text], images=[pictures], add_special_tokens=False, return_tensors="pt")


def own_answer(model, inputs, count):
    output = model.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=None, pad_token_id=0)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


ANSWER = 8
PICTURES = [picture(0), picture(1), picture(2, (70, 160))]


def place_images(service, prompt, shown):
    """What a gateway sends of these pictures, given their numbers."""
    images = []
    for number in shown:
        tokens = service.image_tokens(data := encoded(PICTURES[number]))
        start = prompt.index(tokens.ids[tokens.start], images[-1].stop if images else 0)
        place = {"start": start, "stop": start + tokens.stop - tokens.start}
        images.append(Image(data=data, digest=str(number), **tokens.model_dump(exclude={"ids"}) | place))
    return images


class Seeing:
    """A model on a worker's engine, beside transformers' own."""

    def __init__(self, folder, model_type):
        self.model, self.processor = save_seeing(folder, model_type)
        self.service = start_service(folder, step_tokens=21, max_batch=4)
        self.engine = self.service.engine

    def ask(self, *parts):
        """A request whose parts are texts and pictures' numbers, and transformers' answer to it."""
        shown = [part for part in parts if isinstance(part, int)]
        content = [{"type": "image"} if part in shown else {"type": "text", "text": part} for part in parts]
        inputs = own_inputs(self.processor, [{"role": "user", "content": content}], [PICTURES[each] for each in shown])
        prompt = inputs["input_ids"][0].tolist()
        asked = request(prompt, ANSWER, images=place_images(self.service, prompt, shown))
        return asked, own_answer(self.model, inputs, ANSWER)
