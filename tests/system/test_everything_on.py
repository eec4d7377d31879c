"""One server with every feature on, through a sleep and a reload. The chaos run adds failover."""

import pytest

from benchmarks import chaos
from tests.support.mixed import essence
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow

FEATURES = chaos.FEATURES["all"]
CASES = [chaos.Case("schema", 0, chaos.ADAPTER, image=True), chaos.Case("sampling", 1)]


def test_a_sleeping_model_is_swapped_and_both_find_their_own_prefixes_on_disk(tmp_path):
    def configure(name):
        lines = FEATURES.lines.format(model=tmp_path / name, site=tmp_path)
        config.write_text(f"model = '{tmp_path / name}'\nname = 'chaos'\nidle_timeout = 0.5\ndevices = 'cpu'\n{lines}")

    def answers():
        eventually(lambda: all(each["state"] == "sleeping" for each in server.workers))
        replies = [server.post(chaos.CHAT, **chaos.request(each)) for each in CASES]
        cached = [each["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for each in replies]
        return cached, [essence(each) for each in replies]

    config = tmp_path / "baton.toml"
    for seed, name in enumerate("ab"):
        chaos.save_model(tmp_path / name, FEATURES, seed)
    configure("a")
    with Server("serve", "--config", config) as server:
        cached, first = answers()
        assert cached == [False, False] and answers() == ([True, True], first)
        configure("b")
        server.post("/admin/reload")
        cached, second = answers()
        assert cached == [False, False] and all(old != new for old, new in zip(first, second, strict=True))
        assert server.workers[0]["warnings"] == []
