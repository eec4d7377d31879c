"""A spaCy package behind a real gateway, against spaCy's own `nlp(text).ents`."""

import os
import shutil

import pytest

from tests.support.pipelines import expected, save, story, trained
from tests.support.servers import Server

pytestmark = pytest.mark.slow

PACKAGE = """
import os
from pathlib import Path

import spacy

@spacy.Language.component("trap")
def trap(doc):
    if "poison" in doc.text:
        raise KeyError(doc.text)
    if "crash" in doc.text and (fuse := Path(__file__).with_name("fuse")).exists():
        fuse.unlink()
        os._exit(1)
    return doc

def load():
    nlp = spacy.util.load_model_from_init_py(__file__)
    nlp.add_pipe("trap")
    nlp.max_length = 400
    return nlp
"""


@pytest.fixture(scope="module")
def nlp():
    return trained()


@pytest.fixture(scope="module")
def package(nlp, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site") / "xx_names"
    shutil.copy(f"{save(nlp, folder / 'xx_pipeline-0.0.0')}/meta.json", folder)
    (folder / "__init__.py").write_text(PACKAGE)
    return folder


@pytest.fixture(scope="module")
def server(package):
    path = os.pathsep.join([os.environ["PYTHONPATH"], str(package.parent)])
    with Server("serve", "xx_names", "--devices", "cpu", env={"PYTHONPATH": path}) as server:
        yield server


def entities(server, texts, **options):
    return [each["entities"] for each in server.post("/classify", input=texts, **options)["data"]]


def test_entities_are_spacys_own(server, nlp):
    texts = ["", " ", *(story(seed, seed % 7)[0] for seed in range(100, 130))]
    reply = server.post("/classify", input=texts)
    assert reply["data"] == [{"index": at, "entities": expected(nlp, text)} for at, text in enumerate(texts)]
    assert {entity["label"] for each in reply["data"] for entity in each["entities"]} == {"PER", "LOC"}
    assert reply["usage"]["prompt_tokens"] == sum(map(len, texts))


def test_a_text_beyond_max_length_and_a_taggers_limit_keeps_its_offsets(server, nlp):
    text = story(1, 6500)[0]
    assert len(text) > 2**17 and server.workers[0]["max_context"] == 400
    whole = expected(nlp, text)
    assert len(whole) > 5000
    assert entities(server, [text, "in Paris"]) == [whole, expected(nlp, "in Paris")]
    assert entities(server, text, truncate=True) == [expected(nlp, text[:400])]


def test_half_a_surrogate_pair_counts_as_one_character(server, nlp):
    reply = server.http.post("/classify", content=r'{"input": "we \ud800 met Paris"}')
    assert reply.json()["data"][0]["entities"] == expected(nlp, "we \ufffd met Paris") != []


def test_a_text_that_breaks_the_pipeline_fails_alone_and_is_not_logged(server, nlp):
    reply = server.http.post("/classify", json={"input": ["near Paris", "poison 123"]})
    assert (reply.status_code, reply.json()["error"]["param"]) == (500, "input[1]")
    assert entities(server, "near Paris") == [expected(nlp, "near Paris")]
    assert "KeyError" in server.log and "poison 123" not in server.log


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/classify", '{"input": "a", "aggregation_strategy": "simple"}', "Leave out `aggregation_strategy`"),
        ("/tokenize", '{"prompt": "a"}', "has no token ids"),
        ("/v1/embeddings", '{"input": "a"}', "/classify"),
    ],
)
def test_what_it_cannot_do_is_refused(server, route, body, words):
    reply = server.http.post(route, content=body)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_request_outlives_its_worker(server, nlp, package):
    before = server.workers[0]["pid"]
    (package / "fuse").touch()
    text = story(2, 100)[0] + "crash"
    assert entities(server, text) == [expected(nlp, text)]
    assert server.workers[0]["pid"] != before
