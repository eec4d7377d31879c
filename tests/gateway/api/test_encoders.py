"""Real checkpoints behind one real gateway, against their reference pipelines."""

import base64
import json
import re
import shlex
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from tests.support.encoders import PEOPLE, PLACES, news, save_encoder
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TAGGER = "dslim/bert-base-NER"

TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "Cats purr.",
    "  Ünïcode, 你好 and 🙂 with a [SEP] and a [PAD] in it\n",
    "Angela Merkel met Wolfgang Schäuble of the Bundesbank in New York City. " * 6,
]
LONG = "How many people live in the city of Berlin today? " * 60
QUERY = "How many people live in Berlin?"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    save_encoder(folder, "ForSequenceClassification", id2label=dict(enumerate(["sad", "calm", "glad"])))
    return str(folder)


@pytest.fixture(scope="module")
def server(tmp_path_factory, classifier):
    models = {"embedder": EMBEDDER, "tagger": TAGGER, "classifier": classifier, "reranker": RERANKER}
    tables = "".join(f"[[models]]\nname = '{name}'\nmodel = '{model}'\n" for name, model in models.items())
    config = tmp_path_factory.mktemp("config") / "baton.toml"
    config.write_text(f"devices = 'cpu'\ndtype = 'float32'\n{tables}", encoding="utf-8")
    with Server("serve", "--config", config, fork_workers=True) as server:
        yield server


@pytest.fixture(scope="module")
def embedder():
    return SentenceTransformer(EMBEDDER, device="cpu")


def embed(server, input, **fields):
    return np.array(
        [item.embedding for item in server.client.embeddings.create(model="embedder", input=input, **fields).data]
    )


def test_embeddings_match_sentence_transformers(server, embedder):
    reply = server.client.embeddings.create(model="embedder", input=TEXTS)
    np.testing.assert_allclose([item.embedding for item in reply.data], embedder.encode(TEXTS), atol=1e-5)
    assert [item.index for item in reply.data] == [0, 1, 2, 3]
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, embedder.tokenizer(TEXTS).input_ids))


def test_a_text_token_ids_and_batches_of_them(server, embedder):
    ids = embedder.tokenizer([*TEXTS, LONG]).input_ids
    expected = embedder.encode([*TEXTS, LONG])
    np.testing.assert_allclose(embed(server, TEXTS[0]), expected[:1], atol=1e-5)
    np.testing.assert_allclose(embed(server, ids[0]), expected[:1], atol=1e-5)
    np.testing.assert_allclose(embed(server, ids, extra_body={"truncate": True}), expected, atol=1e-5)


def test_an_operator_can_have_long_inputs_cut_by_default(embedder):
    flags = ("--devices", "cpu", "--dtype", "float32", "--truncate-inputs")
    with Server("serve", EMBEDDER, *flags, fork_workers=True) as server:
        (item,) = server.post("/v1/embeddings", input=LONG)["data"]
        np.testing.assert_allclose(item["embedding"], embedder.encode(LONG), atol=1e-5)
        assert server.http.post("/v1/embeddings", json={"input": LONG, "truncate": False}).status_code == 400


def test_base64_is_the_floats_in_little_endian(server):
    (plain,) = server.post("/v1/embeddings", input=TEXTS[0])["data"]
    (packed,) = server.post("/v1/embeddings", input=TEXTS[0], encoding_format="base64")["data"]
    assert list(struct.unpack("<384f", base64.b64decode(packed["embedding"]))) == plain["embedding"]


def test_dimensions_shorten_and_normalise_again(server, embedder):
    expected = embedder.encode(TEXTS, truncate_dim=32, normalize_embeddings=True)
    np.testing.assert_allclose(embed(server, TEXTS, dimensions=32), expected, atol=1e-5)


def test_a_long_input_is_refused_unless_truncation_is_asked_for(server, embedder):
    with pytest.raises(openai.BadRequestError, match=r"length is 256 tokens.*input\[1\]` has 662 tokens") as caught:
        embed(server, ["short", LONG])
    assert caught.value.code == "context_length_exceeded"
    for fields in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        np.testing.assert_allclose(embed(server, LONG * 100, extra_body=fields), embedder.encode([LONG]), atol=1e-5)
    cut = embed(server, LONG, extra_body={"truncate_prompt_tokens": 5})
    np.testing.assert_allclose(cut, embedder.encode(["How many people"]), atol=1e-5)


def test_rerank_matches_sentence_transformers(server):
    reference = CrossEncoder(RERANKER, device="cpu")
    logits = reference.predict([(QUERY, text) for text in [*TEXTS, LONG]], activation_fn=torch.nn.Identity())
    order = np.argsort(-logits).tolist()
    request = {"query": QUERY, "documents": [*TEXTS, {"text": LONG}], "truncate": True}
    assert server.post("/v1/rerank", **request, raw_scores=True)["results"] == [
        {"index": index, "relevance_score": pytest.approx(logits[index], abs=1e-3)} for index in order
    ]
    assert server.post("/v2/rerank", **request, top_n=2, return_documents=True)["results"] == [
        {
            "index": index,
            "relevance_score": pytest.approx(1 / (1 + np.exp(-logits[index])), abs=1e-4),
            "document": {"text": [*TEXTS, LONG][index]},
        }
        for index in order[:2]
    ]
    (cut,) = server.post("/v2/rerank", query=QUERY, documents=[LONG], max_tokens_per_doc=3, raw_scores=True)["results"]
    assert cut["relevance_score"] == pytest.approx(reference.predict((QUERY, "How many people")), abs=1e-3)


def test_a_classifier_matches_its_pipeline(server, classifier):
    (item,) = server.post("/classify", model="classifier", input=TEXTS[0])["data"]
    expected = pipeline("text-classification", classifier)(TEXTS[0], top_k=None)
    assert item["labels"] == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in expected]


def assert_tags_match(server, texts, strategy="first", **options):
    fields = {} if strategy == "first" else {"aggregation_strategy": strategy}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.post, "/classify", model="tagger", input=texts, **fields)
        expected = pipeline("ner", TAGGER, aggregation_strategy=strategy, device="cpu", **options)(texts)
    data = reply.result()["data"]
    assert [[(e["label"], e["start"], e["end"], e["score"]) for e in item["entities"]] for item in data] == [
        [(e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-3)) for e in entities]
        for entities in expected
    ]
    return data


@pytest.mark.parametrize("strategy", ["first", "simple"])
def test_a_tagger_matches_its_pipeline(server, strategy):
    data = assert_tags_match(server, [*TEXTS, ""], strategy)
    assert [(each["label"], each["text"]) for each in data[0]["entities"]] == [("LOC", "Berlin")]


def test_a_tagger_loses_no_entity_in_three_windows(server):
    text = news(800)
    (item,) = assert_tags_match(server, [text], stride=128)
    assert len(server.post("/tokenize", model="tagger", prompt=text)["tokens"]) > 2 * 512 - 128
    # The model, in its pipeline too, may split or clip a name. Each must still be found.
    labels = {each["end"]: each["label"] for each in item["entities"]}
    for match in re.finditer("|".join(PEOPLE + PLACES), text):
        assert labels.get(match.end()) == ("PER" if match[0] in PEOPLE else "LOC"), match


def steps(server):
    return server.metric("engine_steps_total", model_name="embedder")


def waiting(server):
    return server.metric("num_requests_waiting", model_name="embedder")


def test_concurrent_requests_share_steps(server, embedder):
    texts = [f"{TEXTS[3]} {index}" for index in range(32)]
    before = steps(server)
    with ThreadPoolExecutor(32) as pool:
        vectors = list(pool.map(lambda text: embed(server, text)[0], texts))
    assert 0 < steps(server) - before < len(texts)
    np.testing.assert_allclose(vectors, embedder.encode(texts), atol=1e-5)


def test_a_large_request_lets_a_small_one_by_and_ends_when_its_client_leaves(server):
    before = server.metric("prompt_tokens_total", model_name="embedder")
    body = json.dumps({"input": ["word " * 250] * 2000}).encode()
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as connection:
        head = b"POST /v1/embeddings HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % len(body)
        connection.sendall(head + body)
        eventually(lambda: waiting(server))
        assert embed(server, "small").shape == (1, 384)
    eventually(lambda: not waiting(server))
    # Less than the two slices that the gateway had sent, so the worker itself dropped some.
    assert server.metric("prompt_tokens_total", model_name="embedder") - before < 2 * 16000


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("/v1/embeddings", {}, "`input` is required"),
        ("/v1/embeddings", {"input": []}, "at least 1"),
        ("/v1/embeddings", {"input": ["a", ""]}, "`input[1]` is empty"),
        ("/v1/embeddings", {"input": [[1], []]}, "`input[1]` is empty"),
        ("/v1/embeddings", {"input": ["a", [1]]}, "must be a string"),
        ("/v1/embeddings", {"input": [True, 1.5]}, "must be a string"),
        ("/v1/embeddings", {"input": [-1]}, "0 to 30521"),
        ("/v1/embeddings", {"input": [[30522]]}, "0 to 30521"),
        ("/v1/embeddings", {"input": [5] * 257}, "has 257 tokens"),
        ("/v1/embeddings", {"input": "word " * 10**6}, "has at least"),
        ("/v1/embeddings", {"input": [[5] * 200] * 2000}, "more than 300000 token ids"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "at most 2048"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "at most 384"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "`dimensions`"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "`encoding_format`"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "from 3 to 256"),
        ("/v1/embeddings", {"input": "a", "model": "reranker"}, "/v1/rerank"),
        ("/v1/rerank", {"query": "", "documents": ["a"]}, "`query`"),
        ("/v1/rerank", {"query": "a", "documents": []}, "`documents`"),
        ("/v1/rerank", {"query": "a", "documents": ["a", {"title": "b"}]}, "item 1"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "top_n": 0}, "`top_n`"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "rank_fields": ["title"]}, "`rank_fields`"),
        ("/v1/rerank", {"query": "a", "documents": ["a", LONG]}, "`documents[1]` has 664 tokens with the query"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "model": "tagger"}, "/classify"),
        ("/classify", {"input": "a"}, "one of: tagger, classifier."),
        ("/classify", {"input": [1], "model": "tagger"}, "`input[0]`"),
        ("/classify", {"input": "a " * 300000, "model": "tagger"}, "at most 131072 tokens"),
        ("/classify", {"input": LONG, "model": "classifier"}, "maximum context length is 64"),
        ("/classify", {"input": "a", "model": "classifier", "aggregation_strategy": "first"}, "whole texts"),
        ("/v1/completions", {"prompt": "a", "model": "embedder"}, "/v1/embeddings"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "model": "tagger"}, "/classify"),
        ("/v1/completions", {"prompt": "a"}, "embedder is at /v1/embeddings"),
    ],
)
def test_bad_input_is_a_400_that_says_why(server, path, body, said):
    response = server.http.post(path, json=body)
    assert response.status_code == 400 and said in response.json()["error"]["message"]
    assert embed(server, "still fine").shape == (1, 384)


def test_the_curl_line_of_start_up_works(server):
    *_, url, _, body = shlex.split(server.wait_for(r"curl .*\n")[0])
    assert len(server.http.post(url, content=body).json()["data"][0]["embedding"]) == 384


def test_status_shows_each_encoder(server):
    assert [(each["runner"], each["max_context"]) for each in server.workers] == [
        ("encoder", limit) for limit in (256, 512, 64, 512)
    ]
    assert all(each["warmup_tokens_per_second"] > 0 for each in server.workers)
