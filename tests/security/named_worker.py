"""The scripted worker under other names: python -m tests.security.named_worker NAME [ALIAS...]"""

import sys

from tests.support import scripted
from workers.protocol.settings import ModelSettings

if __name__ == "__main__":
    name, *aliases = sys.argv[1:]
    scripted.ModelSettings = lambda **values: ModelSettings(**values | {"name": name, "aliases": aliases})
    scripted.main()
