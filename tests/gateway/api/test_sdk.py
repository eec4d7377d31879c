"""What OpenAI's SDK makes of embeddings and of errors, on a server with an encoder and a rate limit."""

import json

import openai
import pytest

from tests.support.schemas import conforming
from tests.support.servers import Server

pytestmark = pytest.mark.slow

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def server():
    keys = json.dumps([{"name": "a", "key": "none"}, {"name": "b", "key": "slow", "requests_per_minute": 1}])
    with Server("serve", EMBEDDER, "--devices", "cpu", env={"BATON_KEYS": keys}, fork_workers=True) as server:
        server.http.headers["authorization"] = "Bearer none"
        yield server


def test_embeddings_conform_and_the_sdk_decodes_the_same_numbers(server):
    plain = conforming("CreateEmbeddingResponse", server.post("/v1/embeddings", input=["Cats purr.", "你好"]))
    decoded = server.client.embeddings.create(model=EMBEDDER, input=["Cats purr.", "你好"])
    assert [each.embedding for each in decoded.data] == [each["embedding"] for each in plain["data"]]


def test_a_text_is_tokenised_as_the_encoder_reads_it(server):
    assert server.post("/tokenize", prompt="Cats.", return_token_strs=True)["token_strs"] == [
        "[CLS]",
        "cats",
        ".",
        "[SEP]",
    ]


def test_a_wrong_key_and_a_rate_limit_are_the_sdks_own_errors(server):
    def embed(key):
        server.client.with_options(api_key=key).embeddings.create(model=EMBEDDER, input="a")

    with pytest.raises(openai.AuthenticationError):
        embed("wrong")
    with pytest.raises(openai.RateLimitError) as caught:
        for _ in range(5):
            embed("slow")
    assert caught.value.request_id and int(caught.value.response.headers["retry-after"]) > 0
