"""Shortens the start of the processes that tests run. tests/conftest.py puts this folder on PYTHONPATH."""

import os
import sys

# transformers and httpx import these wherever they are installed, which adds over a third to a worker's start.
# `--quantize` and `--adapter` bring them back; a test that sets either in another way sets WITH_EXTRAS.
UNUSED = ["peft", "rich", "scipy", "sklearn", "torchao"]


class SharedScans:
    """Importing transformers reads all of its models' source, twice. One process saves the result for the rest."""

    def find_spec(self, name, path, target=None):
        if name != "transformers.utils.import_utils":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            scan = module.define_import_structure
            module.define_import_structure = lambda path, prefix=None: saved(scan, path, prefix)

        spec.loader.exec_module = execute_and_wrap
        return spec


def saved(scan, path, prefix):
    import hashlib
    import pickle
    from pathlib import Path

    file = Path(os.environ["TRANSFORMERS_SCANS"], hashlib.sha256(f"{path} {prefix}".encode()).hexdigest())
    if not file.exists():
        (draft := file.with_suffix(f".{os.getpid()}")).write_bytes(pickle.dumps(scan(path, prefix)))
        draft.replace(file)
    return pickle.loads(file.read_bytes())


if "TRANSFORMERS_SCANS" in os.environ:
    sys.meta_path.insert(0, SharedScans())

if any(word.startswith(("--quantize", "--adapter")) for word in sys.orig_argv):
    os.environ["WITH_EXTRAS"] = "1"  # for its children too

if "-m" in sys.orig_argv[:3] and "WITH_EXTRAS" not in os.environ:
    module = sys.orig_argv[sys.orig_argv.index("-m") + 1]
    if module.partition(".")[0] in ("gateway", "workers", "tests"):
        sys.modules.update(dict.fromkeys(UNUSED))

if "RECITING" in os.environ and sys.orig_argv[3:5] in (["workers", "run"], ["workers", "fork"]):  # for `Site`
    from tests.support import alphabet

    sys.modules["workers.model.startup"] = alphabet
