"""docs/api.md tells the truth about every parameter."""

import re
from typing import get_type_hints

import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming

from gateway.server.routes import ROUTES
from tests.gateway.api.test_bad_requests import GOOD
from tests.support.schemas import properties
from tests.support.servers import ROOT

SECTIONS = {
    "Chat and text completions": ["/v1/chat/completions", "/v1/completions"],
    "Responses": ["/v1/responses"],
    "Messages": ["/v1/messages", "/v1/messages/count_tokens"],
    "EasyDeL": ["/chat", "/instruct"],
    "Tokenizer": ["/tokenize", "/detokenize"],
    "Encoders": ["/v1/embeddings", "/v1/rerank", "/v2/rerank", "/classify"],
}
OFFICIAL = {
    "Chat and text completions": properties("CreateChatCompletionRequest") | properties("CreateCompletionRequest"),
    "Responses": properties("CreateResponse"),
    "Messages": get_type_hints(MessageCreateParamsStreaming).keys() - {"user_profile_id", "workspace_id"},  # headers
    "Encoders": properties("CreateEmbeddingRequest"),
}
FIELDS = {route.path: route.body.model_fields.keys() for route in ROUTES if route.body and route.access == "key"}


def documented(section):
    """Each field of the section's table, and the first word of its treatment."""
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8").split(f"\n## {section}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (Honoured|Accepted|Refused)[^|]*\|(.*)\|$", text, re.MULTILINE)
    return {name: word for word, cell in rows for name in re.findall(r"`(\w+)`", re.sub(r"\(.*?\)", "", cell))}


def test_every_route_with_a_body_has_a_table():
    assert {path for paths in SECTIONS.values() for path in paths} == FIELDS.keys()


@pytest.mark.parametrize("section", SECTIONS)
def test_a_table_has_the_fields_of_its_request_types_and_of_the_official_api(section):
    assert documented(section).keys() == set(OFFICIAL.get(section, ())).union(*map(FIELDS.get, SECTIONS[section]))


@pytest.mark.parametrize(
    ("section", "path"), [(name, path) for name in SECTIONS for path in SECTIONS[name] if path in GOOD]
)
def test_nonsense_passes_in_accepted_fields_alone(quick, section, path):
    for name, treatment in documented(section).items():
        if name in FIELDS[path] or treatment == "Accepted":
            response = quick.http.post(path, json=GOOD[path] | {name: 1234.5})
            if treatment == "Accepted":
                assert response.status_code == 200, name
            else:
                assert response.status_code == 400 and response.json()["error"]["param"].startswith(name), name


@pytest.mark.parametrize(
    ("name", "harmless", "changing"),
    [
        ("use_beam_search", False, True),
        ("add_generation_prompt", True, False),
        ("bad_words", [], ["cat"]),
        ("prompt_logprobs", None, 0),
    ],
)
def test_an_extension_that_baton_lacks_is_refused_unless_it_asks_for_nothing(quick, name, harmless, changing):
    path = "/v1/chat/completions"
    assert quick.http.post(path, json=GOOD[path] | {name: harmless}).status_code == 200
    assert quick.http.post(path, json=GOOD[path] | {name: changing}).json()["error"]["param"] == name
