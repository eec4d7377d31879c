"""Writes the folder that stands in for a GGUF model, in Hugging Face's cache. It can be deleted at any time."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import cached_assets_path, constants

from workers.checkpoint.gguf import header as headers
from workers.checkpoint.gguf import index
from workers.checkpoint.gguf.header import Header
from workers.common.errors import StartupError

Stream = Callable[[int], bytes]
WAY_OUT = "Use another file, such as a Q4_K_M, or the original model."


def describe(name: str, files: list[Path], streams: Iterable[Stream] | None = None) -> Path:
    """Refuses what Baton can't run. With `streams`, the files are not here yet, and their headers come from those."""
    try:
        header = headers.read(streams or _opened(files))
        if streams is None:
            _check_sizes(header, files)
    except (ValueError, TypeError, RecursionError) as error:
        raise StartupError(f"{name} can't be read as GGUF: {error}. Download it again, with all its parts.") from None
    # All that the folder is made from. Small tensors have a say too, and so a file's time counts.
    sources = [each.read_bytes() for each in sorted(Path(__file__).parent.glob("*.py"))]
    times = streams is None and [each.stat().st_mtime_ns for each in files]
    header.digest.update(repr((files, times, sources, version("transformers"))).encode())
    try:
        folder: Path = (
            cached_assets_path("baton", "gguf", assets_dir=constants.HF_ASSETS_CACHE) / header.digest.hexdigest()[:32]
        )
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                _write(name, header, files, streams is None, draft := Path(scratch, "draft"))
                with suppress(OSError):  # another process was quicker
                    draft.rename(folder)
    except OSError as error:
        raise StartupError(
            f"Could not write the description of {name} ({error}). Set HF_ASSETS_CACHE to a folder that can be written."
        ) from None
    return folder


def _opened(files: list[Path]) -> Iterator[Stream]:
    for path in files:
        with path.open("rb") as file:
            yield file.read


def _check_sizes(header: Header, files: list[Path]) -> None:
    sizes = [each.stat().st_size for each in files]
    if short := [each.part for each in header.tensors.values() if each.offset + each.nbytes > sizes[each.part]]:
        raise ValueError(f"{files[short[0]].name} is cut short")


def _write(name: str, header: Header, files: list[Path], is_here: bool, folder: Path) -> None:
    from workers.checkpoint.gguf import architectures, vocabulary  # which take seconds
    from workers.checkpoint.quantized import Unsupported

    numbers = partial(_numbers, header, files if is_here else [])
    try:
        config = architectures.config_of(architectures.Facts(header, numbers)) | _types(header)
    except Unsupported as kind:
        raise StartupError(f"{name} is a GGUF file with {kind}, which Baton can't run. {WAY_OUT}") from None
    except KeyError as key:
        raise StartupError(f"{name} is a GGUF file that lacks {key.args[0]}. {WAY_OUT}") from None
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    (folder / "generation_config.json").write_text(json.dumps(vocabulary.generation_config_of(header.values)))
    own = index.Index(architecture=header.values["general.architecture"], files=files, tensors=header.tensors)
    try:
        vocabulary.tokenizer_of(header.values).save_pretrained(folder)
    except Exception as error:  # `tokenizers` raises nothing narrower
        own.tokenizer_problem = str(error) if isinstance(error, Unsupported) else f"a damaged tokenizer ({error})"
    (folder / index.NAME).write_text(own.model_dump_json())


def _numbers(header: Header, files: list[Path], name: str) -> list[float] | None:
    if not files or not (info := header.tensors.get(name)):
        return None
    numbers: list[float] = np.fromfile(files[info.part], np.float32, info.nbytes // 4, offset=info.offset).tolist()
    return numbers


def _types(header: Header) -> dict[str, Any]:
    """What a config says of its weights' type."""
    from workers.checkpoint.quantized import Unsupported, ggml

    sizes = Counter[str]()
    for each in header.tensors.values():
        sizes[each.kind] += each.nbytes
    if strange := sorted(set(sizes) - {*ggml.TYPES, *ggml.FLOATS}):
        raise Unsupported(f"weights of the type {', '.join(strange)}")
    if set(sizes) & set(ggml.TYPES):
        return {"dtype": "bfloat16", "quantization_config": {"quant_method": "gguf"}}
    return {"dtype": str(ggml.FLOATS[sizes.most_common(1)[0][0]]).removeprefix("torch.")}
