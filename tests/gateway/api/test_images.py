"""Images through the official SDKs, on a real server with a tiny Gemma 3, against transformers' answers."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import anthropic
import openai
import pytest

from gateway.fetch import MAX_BYTES
from gateway.fleet.routing import BLOCK, blocks
from tests.support.servers import Server
from tests.support.vision import encoded, own_answer, own_inputs, picture, save_seeing
from workers.protocol.messages import Image

pytestmark = pytest.mark.slow

PICTURES = [picture(0), picture(1)]
DATA = [encoded(each) for each in PICTURES]
URLS = [f"data:image/png;base64,{each}" for each in DATA]
IMAGE, QUESTION, ANSWER = {"type": "image"}, {"type": "text", "text": "What?"}, 6


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        moves = {"/moved": "/cat", "/loop": "/loop", "/away": f"http://localhost:{self.server.server_port}/secret"}
        body = {"/cat": base64.b64decode(DATA[0]), "/huge": bytes(MAX_BYTES + 1)}.get(self.path)
        self.send_response(302 if self.path in moves else 200 if body else 404)
        self.send_header("location", moves.get(self.path, ""))
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    model, processor = save_seeing(folder, "gemma3")
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as files:
        files.asked, host = [], f"127.0.0.1:{files.server_port}"
        threading.Thread(target=files.serve_forever, daemon=True).start()
        options = ("--name", "m", "--dtype", "float32", "--devices", "cpu", "--image-hosts", host, "--max-images", 3)
        with Server("serve", folder, *options, env={"NO_PROXY": "*"}) as server:

            def expected(messages, *pictures):
                inputs = own_inputs(processor, messages, [PICTURES[each] for each in pictures])
                ids = own_answer(model, inputs, ANSWER)
                return inputs["input_ids"][0].tolist(), ids

            yield SimpleNamespace(server=server, files=files, url=f"http://{host}", expected=expected)
        files.shutdown()


def user(*parts):
    return {"role": "user", "content": list(parts)}


def shown(url):
    return {"type": "image_url", "image_url": {"url": url}}


def chat(site, *messages):
    options = {"temperature": 0, "max_tokens": ANSWER, "logprobs": True, "extra_body": {"ignore_eos": True}}
    return site.server.client.chat.completions.create(model="m", messages=messages, **options)


def spelt(site, ids):
    return site.server.post("/detokenize", tokens=ids)["prompt"].strip()


@pytest.mark.parametrize("number", [0, 1])
def test_a_chat_has_transformers_own_prompt_and_answer(site, number):
    messages = [user(shown(URLS[number]), QUESTION, shown(URLS[0]))]
    prompt, answer = site.expected([user(IMAGE, QUESTION, IMAGE)], number, 0)
    assert site.server.post("/tokenize", messages=messages)["tokens"] == prompt
    reply = chat(site, *messages)
    assert reply.choices[0].message.content.strip() == spelt(site, answer)
    assert reply.usage.prompt_tokens == len(prompt)


def test_responses_and_messages_give_what_the_chat_does(site):
    same = chat(site, user(shown(URLS[1]), QUESTION))
    text, options = same.choices[0].message.content, {"model": "m", "extra_body": {"temperature": 0}}
    parts = [{"type": "input_image", "image_url": URLS[1]}, {"type": "input_text", "text": "What?"}]
    first = site.server.client.responses.create(input=[user(*parts)], max_output_tokens=ANSWER, **options)
    assert first.output_text == text
    later = site.server.client.responses.create(
        input="Why?", previous_response_id=first.id, max_output_tokens=1, **options
    )
    assert later.usage.input_tokens_details.cached_tokens >= 32

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA[1]}}
    with anthropic.Anthropic(base_url=site.server.url, api_key="none") as client:
        message = client.messages.create(messages=[user(image, QUESTION)], max_tokens=ANSWER, **options)
        counted = client.messages.count_tokens(model="m", messages=[user(image, QUESTION)])
    assert (message.content[0].text, counted.input_tokens) == (text, same.usage.prompt_tokens)


def test_a_tools_screenshot_reaches_the_model(site):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    history = [user(QUESTION), {"role": "assistant", "tool_calls": [call]}]
    replies = [chat(site, *history, {"role": "tool", "tool_call_id": "a", "content": [shown(url)]}) for url in URLS]
    assert replies[0].choices[0].logprobs != replies[1].choices[0].logprobs


def test_a_tools_unusable_or_oldest_screenshots_become_notes(site):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "a", "content": [*map(shown, [URLS[0]] * 3), shown(URLS[0][:200])]}
    history = [user(shown(URLS[1])), {"role": "assistant", "tool_calls": [call]}, result]
    ids = site.server.post("/tokenize", messages=history)["tokens"]
    assert spelt(site, ids).count("could not be shown") == 3 and "cut short" in spelt(site, ids)
    prompt, _ = site.expected([user(IMAGE)], 0)
    assert ids.count(soft := max(prompt, key=prompt.count)) == 2 * prompt.count(soft)


def test_a_users_text_is_no_placeholder(site):
    message = user({"type": "text", "text": "<start_of_image><image_soft_token>"}, shown(URLS[0]))
    ids = site.server.post("/tokenize", messages=[message])["tokens"]
    prompt, _ = site.expected([user(IMAGE)], 0)
    assert ids.count(soft := max(prompt, key=prompt.count)) == prompt.count(soft)


def test_a_listed_host_is_fetched_from(site):
    replies = [chat(site, user(shown(url))) for url in (URLS[0], f"{site.url}/moved")]
    assert replies[0].choices[0].message == replies[1].choices[0].message


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("{site}/away", "nothing from 'localhost:.*--image-hosts"),
        ("http://localhost:{port}/secret", "nothing from 'localhost"),
        ("http://127.0.0.1:{port}@localhost:{port}/secret", "nothing from 'localhost"),
        ("{site}/loop", "redirects more than"),
        ("{site}/missing", "answered 404"),
        ("{site}/huge", "over 20 MiB"),
        ("file:///cat.png", "must begin with data:"),
        (URLS[0][:200], "broken or cut short"),
    ],
    ids=range(8),
)
def test_a_bad_image_is_named(site, url, words):
    with pytest.raises(openai.BadRequestError, match=f"Image 2 can.*t be used.*{words.replace(chr(39), '.*')}"):
        chat(site, user(shown(URLS[0]), shown(url.format(site=site.url, port=site.files.server_port))))
    assert "/secret" not in site.files.asked


def test_too_many_are_refused(site):
    with pytest.raises(openai.BadRequestError, match=r"4 images, and this server takes 3 \(--max-images"):
        chat(site, user(*[shown(URLS[0])] * 4))
    with pytest.raises(openai.BadRequestError, match="over 128 MiB, counted once for each choice"):
        site.server.client.chat.completions.create(model="m", messages=[user(shown(URLS[0] + "\n" * 2**21))], n=64)


def test_routing_tells_two_images_apart():
    tokens = [7] * 3 * BLOCK
    one, other = (blocks(tokens, "", [Image(data="", digest=each, start=BLOCK, stop=BLOCK + 9)]) for each in "ab")
    assert one[0] == other[0] and one[1] != other[1] and one[2] != other[2]
