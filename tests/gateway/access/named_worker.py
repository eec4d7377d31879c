"""The scripted worker under other names: python -m tests.gateway.access.named_worker NAME [ALIAS...]"""

import sys

from workers.common.settings import ModelSettings

if __name__ == "__main__":
    sys.modules["torch"] = None  # as in the scripted worker
    from tests.support import scripted

    name, *aliases = sys.argv[1:]
    scripted.ModelSettings = lambda **values: ModelSettings(**values | {"name": name, "aliases": aliases})
    scripted.main()
