"""Has other people's tools write the tiny checkpoints in this folder, and records the logits that they should give.

It needs an environment of its own: `pip install auto-round compressed-tensors gguf`, and from AutoGPTQ's wheel the
file `qlinear_cuda.py`, in a folder on PYTHONPATH. auto-round carries llama.cpp's converter.
"""

import contextlib
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import auto_round
import gguf
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, TokenizersBackend

HERE = Path(__file__).parent
PROMPT = [(7 * at * at + 3 * at) % 280 + 3 for at in range(40)]
SMALL = {
    "vocab_size": 288, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 512, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
    "initializer_range": 0.2, "rms_norm_eps": 1e-5, "tie_word_embeddings": True,
}  # fmt: skip
WIDE = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 1, "initializer_range": 0.1}
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = {"shared_expert_intermediate_size": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 5000.0}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
          "original_max_position_embeddings": 8192, "rope_theta": 5e5}  # fmt: skip
DELTA_NET = {
    "head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "vocab_size": 296, "linear_key_head_dim": 16, "linear_value_head_dim": 32,
    "rope_parameters": {"mrope_section": [2, 1, 1], "mrope_interleaved": True, "rope_theta": 1e4},
}  # fmt: skip
TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}
GEMMA_4 = {
    "head_dim": 16, "sliding_window": 8, "num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention"] * 2, "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": 288,
}  # fmt: skip
GPT_OSS = {"head_dim": 16, "sliding_window": 8, "num_local_experts": 3, "num_experts_per_tok": 2,
           "tie_word_embeddings": False, "rope_parameters": YARN | {"truncate": False}}  # fmt: skip

# A name: the model's type and config, and the converter's options.
GGUFS = {
    "llama3": ("llama", {"head_dim": 16, "rope_parameters": LLAMA3, "max_position_embeddings": 16384}, {}),
    "llama-split": ("llama", {"tie_word_embeddings": False, "attention_bias": True}, {"split_max_tensors": 10}),
    "llama-f16": ("llama", {"num_hidden_layers": 1}, {"ftype": "F16"}),
    "mixtral": ("mixtral", {"num_local_experts": 3}, {}),
    "ministral3": ("ministral3", {"head_dim": 16, "rope_parameters": YARN | {
        "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}}, {}),
    "granite": ("granite", {"attention_multiplier": 0.5, "embedding_multiplier": 2.0, "residual_multiplier": 0.5,
                            "logits_scaling": 2.0}, {}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}, {}),
    "phi3": ("phi3", {"original_max_position_embeddings": 32, "rope_parameters": {
        "rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [2.0, 4.0],
        "partial_rotary_factor": 0.5}}, {}),
    "qwen2": ("qwen2", {"vocab_size": 296, "rope_parameters": YARN}, {}),
    "qwen2-moe": ("qwen2_moe", MOE | SHARED, {}),
    "qwen3": ("qwen3", {"head_dim": 16}, {}),
    "qwen3-moe": ("qwen3_moe", MOE | {"norm_topk_prob": True}, {}),
    "qwen2.5-vl": ("qwen2_5_vl", {"vision_config": TOWER, "text_config": SMALL | {
        "vocab_size": 296, "rope_parameters": {"mrope_section": [2, 1, 1], "rope_theta": 1e3}}}, {}),
    "qwen3-vl": ("qwen3_vl", {"vision_config": TOWER, "text_config": SMALL | {"head_dim": 16, "rope_parameters": {
        "mrope_section": [4, 2, 2], "mrope_interleaved": True, "rope_theta": 1e3}}}, {}),
    "qwen3-vl-moe": ("qwen3_vl_moe", {"vision_config": TOWER, "text_config": SMALL | MOE | {
        "head_dim": 16, "moe_intermediate_size": 64, "rope_parameters": {
            "mrope_section": [4, 2, 2], "mrope_interleaved": True, "rope_theta": 1e3}}}, {}),
    "qwen3.5": ("qwen3_5_text", DELTA_NET, {}),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_NET | MOE | SHARED, {"fuse_gate_up_exps": True}),
    "qwen3.5-moe-f16": ("qwen3_5_moe_text", DELTA_NET | MOE | SHARED, {"ftype": "F16"}),
    "gemma2": ("gemma2", GEMMA, {}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}}, {}),
    "gemma4": ("gemma4_text", GEMMA_4 | {"hidden_size_per_layer_input": 8, "use_double_wide_mlp": True}, {}),
    "gemma4-moe": ("gemma4_text", GEMMA_4 | {
        "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
        "enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32}, {}),
    "gpt-oss": ("gpt_oss", GPT_OSS, {}),
    "gpt-oss-f16": ("gpt_oss", GPT_OSS, {"ftype": "F16"}),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False,
                      "block_ff_dim": 32, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 32}, {}),
}  # fmt: skip
# A name: the model's type and config, auto-round's options, and its format.
ROUNDED = {
    "gptq": ("llama", {"attention_bias": True}, {"scheme": "W4A16", "group_size": 64}, "auto_gptq"),
    "gptq-moe": ("qwen3_moe", MOE, {"scheme": "W4A16", "group_size": 32}, "auto_gptq"),
    "awq": ("llama", {}, {"scheme": "W4A16", "group_size": 64, "sym": False}, "auto_awq"),
    "auto-round": ("llama", {"hidden_size": 128}, {"scheme": "W4A16", "group_size": 128}, "auto_round"),
    "auto-round-2": ("llama", {}, {"scheme": "W2A16", "group_size": 32, "sym": False}, "auto_round"),
    "w4a16": ("llama", {}, {"scheme": "W4A16", "group_size": 64}, "llm_compressor"),
    "w8a8": ("llama", {}, {"scheme": "INT8"}, "llm_compressor"),
    "fp8": ("llama", {"hidden_size": 128, "intermediate_size": 256}, {"scheme": "FP8_BLOCK"}, "fp8"),
    "mxfp4": ("llama", {"tie_word_embeddings": False}, {"scheme": "MXFP4"}, "llm_compressor"),
}


def tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<pad>", "<s>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=288, special_tokens=special, initial_alphabet=alphabet)
    backend.train_from_iterator(["the quick brown fox jumps over the lazy dog, and then the other one"], trainer)
    template = "{% for each in messages %}<s>{{ each.role }}: {{ each.content }}<|im_end|>{% endfor %}<s>assistant:"
    names = dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    return TokenizersBackend(tokenizer_object=backend, chat_template=template, **names)


def random_model(model_type, config):
    torch.manual_seed(0)
    auto = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.for_model(model_type, **SMALL | config))
    for tensor in model.eval().state_dict().values():
        if tensor.ndim == 1 or not tensor.any():  # norms and biases start alike, which would hide a mix-up
            tensor += 0.2 * torch.randn(tensor.shape)
    return model.requires_grad_(False)


def logits(model):
    return model.float()(torch.tensor([PROMPT]), use_cache=False).logits[0, -1].contiguous()


def write_gguf(name, model_type, config, options, scratch):
    """The weights are made such that storing them changes nothing, so the original model gives the answer."""
    folder = Path(auto_round.__file__).parent / "export/export_to_gguf"
    sys.path.append(str(folder))
    source = "".join(each.read_text() for each in folder.glob("conversion/*.py"))
    for kind, name_in_it in re.findall(r"gguf\.(MODEL_ARCH|MODEL_TENSOR)\.(\w+)", source):
        if not hasattr(getattr(gguf, kind), name_in_it):  # of other models, which the `gguf` package has yet to name
            setattr(getattr(gguf, kind), name_in_it, None)
    import conversion

    model, options = random_model(model_type, config), dict(options)
    kind = gguf.LlamaFileType[f"MOSTLY_{options.pop('ftype', 'Q8_0')}"]
    for key, tensor in model.named_parameters():
        matrix = tensor.mT if model_type == "gpt_oss" and tensor.ndim == 3 else tensor
        if matrix.ndim > 1 and matrix.shape[-1] % 32 == 0 and not key.endswith("bias"):
            levels = (matrix / matrix.unflatten(-1, (-1, 32)).abs().amax(-1).repeat_interleave(32, -1) * 127).round()
            matrix.copy_(levels.nan_to_num() / 256)
        else:
            tensor.copy_(tensor.half())
    model.save_pretrained(scratch)
    tokenizer().save_pretrained(scratch)
    if model_type == "qwen3_vl_moe":  # whose published stacks are transposed
        saved = load_file(scratch / "model.safetensors").items()
        turned = {key: each.mT.contiguous() if ".experts." in key else each.clone() for key, each in saved}
        save_file(turned, scratch / "model.safetensors")
    if model_type == "gpt_oss":  # which it does not expect of this model
        options["hparams"] = json.loads((scratch / "config.json").read_text()) | {"quantization_config": {}}
    converter = conversion.get_model_class(type(model).__name__)
    conversion.TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    converter.no_mtp = True
    instance = converter(scratch, kind, HERE / f"{name}.gguf", eager=True, model_name=name, **options)
    for each in (instance, getattr(instance, "impl", instance)):
        each.set_vocab = each._set_vocab_gpt2
    instance.write()
    return logits(model)


def write_rounded(name, model_type, config, options, form, scratch):
    """The answer is that of the weights as auto-round, compressed-tensors or transformers unpacks them."""
    original = scratch / "original"
    random_model(model_type, WIDE | config).bfloat16().save_pretrained(original)
    tokenizer().save_pretrained(original)
    rounder = auto_round.AutoRound(str(original), iters=0, disable_opt_rtn=True, **options)
    rounder.quantize_and_save(str(scratch / "saved"), format=form)
    saved = next((scratch / "saved").rglob("model.safetensors")).parent
    keep(name, saved)
    weights = {key: each.float() for key, each in load_file(original / "model.safetensors").items()}
    if form.startswith("auto_"):
        unpacked = unpacked_by_auto_round(saved)
    else:
        reloaded = AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32).requires_grad_(False)
        with contextlib.suppress(RuntimeError):  # it unpacks FP4 to bfloat16, and then can't multiply
            reloaded(torch.tensor([PROMPT]))  # at which compressed-tensors unpacks
        unpacked = reloaded.state_dict()
    for key in weights.keys() & unpacked.keys():
        weights[key] = unpacked[key][..., : weights[key].shape[-1]].float().contiguous()  # a last group may be padded
    save_file(weights, original / "model.safetensors")
    return logits(AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32))


def unpacked_by_auto_round(folder):
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    tensors, unpacked, sizes = load_file(folder / "model.safetensors"), {}, (config["bits"], config["group_size"])
    for name in [each.removesuffix(".qweight") for each in tensors if each.endswith(".qweight")]:
        levels, zeros, scales = (tensors[f"{name}.{each}"] for each in ("qweight", "qzeros", "scales"))
        if config["quant_method"] == "awq":
            matrix = dequantize_gemm(levels, zeros, scales.float(), *sizes)
        else:
            module = qlinear_torch if config.get("packing_format") == "auto_round" else qlinear_torch_zp
            inputs = len(levels) * 32 // config["bits"]
            layer = module.QuantLinear(*sizes, inputs, scales.shape[1], bias=False)
            layer.qweight, layer.qzeros, layer.scales = levels, zeros, scales.float()
            matrix = layer(torch.eye(inputs))
        unpacked[f"{name}.weight"] = matrix.T
    return unpacked


def write_act_order(name, bits, scratch):
    """auto-round has no act-order. The answer is that of AutoGPTQ's own layers."""
    from qlinear_cuda import QuantLinear

    model = random_model("llama", WIDE)
    model.config.quantization_config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": 32,
        "desc_act": True,
        "sym": False,
    }
    for key, layer in list(model.model.layers.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            outputs, inputs = layer.weight.shape
            group_of = (torch.randperm(inputs) // 32).int()
            scales = ((torch.rand(outputs, inputs // 32) + 1) / 2**bits / 4).half().float()
            zeros = torch.randint(2 ** (bits - 1) - 2, 2 ** (bits - 1) + 2, scales.shape).float()
            layer.weight.copy_((torch.randint(2**bits, (outputs, inputs)) - zeros[:, group_of]) * scales[:, group_of])
            packed = QuantLinear(bits, 32, inputs, outputs, bias=False)
            packed.pack(layer, scales, zeros, group_of)
            model.model.layers.set_submodule(key, packed)
    model.config.save_pretrained(scratch)
    tensors = {key: each.half() if each.is_floating_point() else each for key, each in model.state_dict().items()}
    model.load_state_dict(tensors)
    save_file(
        {key: each.contiguous() for key, each in tensors.items() if key != "lm_head.weight"},
        scratch / "model.safetensors",
    )
    keep(name, scratch)
    return logits(model)


def keep(name, folder):
    (HERE / name).mkdir(exist_ok=True)
    shutil.copyfile(folder / "model.safetensors", HERE / name / "model.safetensors")
    (HERE / name / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text())) + "\n")


def main():
    writers = {name: (write_gguf, each) for name, each in GGUFS.items()}
    writers |= {name: (write_rounded, each) for name, each in ROUNDED.items()}
    writers |= {f"act-order-{bits}": (write_act_order, (bits,)) for bits in (3, 4)}
    path = HERE / "logits.safetensors"
    answers = {name: each.clone() for name, each in load_file(path).items()} if path.exists() else {}
    for name in sys.argv[1:] or writers:
        with tempfile.TemporaryDirectory() as scratch:
            writer, arguments = writers[name]
            answers[name] = writer(name, *arguments, Path(scratch))
        save_file(answers | {"prompt": torch.tensor(PROMPT)}, path)


if __name__ == "__main__":
    main()
