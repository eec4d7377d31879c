"""Where a seeded answer's logprobs are the same to the last bit, on this CPU.

For each model and setting, it lists the circumstances in which an answer differs from the one given alone.
"""

import tempfile
from pathlib import Path

import click

from benchmarks.servers import SMOL
from tests.support.engines import start_service
from tests.support.ranks import on_ranks
from tests.support.same_bits import WIDE, differences, save_wide

SETTINGS = {
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "bfloat16", "quantize": "int8"},
    "int4": {"dtype": "bfloat16", "quantize": "int4"},
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "layers": {"dtype": "bfloat16", "devices": "cpu+cpu"},
    "2-ranks": {"dtype": "bfloat16", "devices": "cpu+cpu", "split": "tensor"},
    "3-ranks": {"dtype": "bfloat16", "devices": "cpu+cpu+cpu", "split": "tensor"},
    "eager": {"dtype": "bfloat16", "eager": True},
    "per-sequence": {"dtype": "bfloat16", "runner": "per-sequence"},
}


@click.command(help=__doc__)
@click.option("--model", "models", multiple=True, default=[*WIDE, SMOL], help="A model, or a tiny one's architecture.")
@click.option("--setting", "settings", multiple=True, default=list(SETTINGS), type=click.Choice(list(SETTINGS)))
def main(models: tuple[str, ...], settings: tuple[str, ...]) -> None:
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            source = save_wide(Path(folder), model) if "/" not in model else model
            for name in settings:
                given = {"kv_memory": "64MiB", "max_context": 512, **SETTINGS[name]}
                split = given.pop("split", None)
                found = on_ranks(differences, source, **given) if split else differences(start_service(source, **given))
                print(f"{model}, {name}: {'differs ' + '; '.join(found) if found else 'the same bits'}", flush=True)


if __name__ == "__main__":
    main()
