import json

from click.testing import CliRunner

from gateway.bench.load import Timing, summarise
from gateway.cli.main import main
from tests.support.servers import baton

SMALL = ("--workload", "single", "--clients", 3, "--requests", 5, "--max-tokens", 7)


def test_its_counts_are_the_servers_own(scripted):
    names = ("generation_tokens_total", "prompt_tokens_total", "prefix_cache_hits_total")
    before = [scripted.metric(name) for name in names]
    result = json.loads(baton("bench", scripted.url, *SMALL, "--json").stdout)
    counted = [scripted.metric(name) - old for name, old in zip(names, before, strict=True)]
    assert [result["tokens"], result["prompt_tokens"], result["cached_tokens"]] == counted
    assert (result["model"], result["requests"], result["tokens"]) == ("scripted", 5, 35)
    table = baton("bench", f"{scripted.url}/v1/", *SMALL).stdout
    assert "35 generated" in table and "to first token" in table


def test_it_takes_its_server_and_key_as_the_other_commands_do(scripted):
    def bench(*args, **env):
        return CliRunner().invoke(main, ["bench", *args, *map(str, SMALL)], env=env, catch_exceptions=False)

    assert "35 generated" in bench(BATON_URL=scripted.url, BATON_API_KEY="from a file\n").stdout
    assert "35 generated" in bench("--url", scripted.url).stdout
    assert "Give the URL once" in bench(scripted.url, "--url", scripted.url).stderr
    assert "is not a server's URL" in bench("127.0.0.1:99999").stderr
    assert "printable ASCII" in bench(scripted.url, "--api-key", "sésame").stderr


def test_a_refused_request_ends_the_run_with_the_servers_words(scripted):
    result = baton("bench", scripted.url, *SMALL, "--model", "absent")
    assert result.returncode == 1 and "not served here" in result.stderr and "Traceback" not in result.stderr


def test_percentiles():
    replies = [Timing(0, [k / 1000, k / 1000 + 0.012], usage={"completion_tokens": 5}) for k in range(1, 201)]
    result = summarise(replies, seconds=4)
    assert result["tokens_per_s"] == 250
    assert result["first_token_ms"] == {"p50": 100, "p90": 180, "p99": 198}
    assert (result["between_tokens_ms"]["p50"], result["between_chunks_ms"]["p50"]) == (3, 12)
