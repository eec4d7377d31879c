"""Images in the paged runner, against `generate()`."""

from types import SimpleNamespace

import pytest
import torch
from transformers import Idefics3Config, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt
from tests.support.vision import ANSWER, FAMILIES, Seeing, encoded, picture, save_seeing
from workers.model.vision.pictures import BadImage
from workers.model.vision.tower import Tower
from workers.protocol.messages import Image


@pytest.fixture(scope="module", params=FAMILIES)
def seeing(request, tmp_path_factory):
    made = Seeing(tmp_path_factory.mktemp("seeing"), request.param)
    assert made.service.handshake.deployment.warnings == []
    assert (made.service.handshake.deployment.execution == "compiled") == (request.param != "gemma4")
    return made


def test_images_beside_text_in_chunks_of_a_mixed_batch(seeing):
    cases = [seeing.ask(0, "What?"), seeing.ask(1, "What?"), seeing.ask("Compare this one, please", 2, "with", 0, "!")]
    assert cases[0][0].prompt == cases[1][0].prompt and cases[0][1] != cases[1][1], "the image makes no difference"
    seeing.model.model.rope_deltas = None  # Qwen's are kept from the last prompt
    cases.append((request(random_prompt(30), ANSWER), greedy(seeing.model, random_prompt(30), ANSWER)))
    events = run(seeing.engine, *(asked for asked, _ in cases))
    assert [event["ids"] for event in events] == [expected for _, expected in cases]


def test_a_second_question_runs_no_tower(seeing, monkeypatch):
    start = "Look at this very picture:", 1, "It was taken from my window, early in the morning."
    run(seeing.engine, seeing.ask(*start, "What?")[0])
    monkeypatch.delattr(type(seeing.engine.runner.tower), "embed")
    asked, expected = seeing.ask(*start, "Why?")
    (event,) = run(seeing.engine, asked.model_copy(update={"generated": expected[:3]}))  # as after a failover
    assert event["ids"] == expected[3:] and event["cached_tokens"] >= asked.images[0].stop


def test_an_image_that_fails_in_the_tower_harms_no_other_request(seeing):
    good, expected = seeing.ask("Well", 2, "?")
    bad = good.model_copy(update={"images": [good.images[0].model_copy(update={"data": "AAAA", "digest": "bad"})]})
    failed, answered = run(seeing.engine, bad, good)
    assert "failed on an image" in failed["error"] and answered["ids"] == expected


@pytest.mark.parametrize("limit", [1000, 300, 100])
def test_a_processor_that_enlarges_every_picture_is_kept_to_the_limit(tmp_path, limit):
    tokenizer = save_seeing(tmp_path, "qwen3_5")[1].tokenizer
    tokenizer.add_tokens(["<global-img>", *(f"<row_{i}_col_{j}>" for i in range(1, 5) for j in range(1, 5))], True)
    pixels = Idefics3ImageProcessorPil(size={"longest_edge": 128}, max_image_size={"longest_edge": 32})
    processor = Idefics3Processor(pixels, tokenizer, image_seq_len=64)
    config = Idefics3Config(image_token_id=tokenizer.convert_tokens_to_ids("<image>"))
    model = SimpleNamespace(config=config, model=None, get_decoder=torch.nn.Identity)
    unlimited, limited = (Tower(model, torch.device("cpu"), processor, most) for most in (4096, limit))
    data = encoded(picture(0, (50, 50)))
    assert 64 < len(limited.tokens(data).ids) <= limit < len(unlimited.tokens(data).ids)


def test_a_picture_of_too_many_tokens_is_scaled_down(tmp_path):
    save_seeing(tmp_path, "qwen3_5")  # whose own limit is 64 tokens, and its least 4
    service = start_service(tmp_path, max_image_tokens=24)
    assert service.image_tokens(encoded(picture(0, (192, 128)))).grid == [1, 8, 12]
    tokens = service.image_tokens(data := encoded(picture(0, (900, 600))))
    assert 12 <= len(tokens.ids) <= 24 and tokens.grid[1] < tokens.grid[2]
    image = Image(data=data, digest="", **tokens.model_dump(exclude={"ids"}))
    (event,) = run(service.engine, request([*tokens.ids, 5], 2, images=[image]))
    assert len(event["ids"]) == 2
    service.engine.runner.tower._max_tokens = 3
    with pytest.raises(BadImage, match="even when scaled down, and --max-image-tokens is 3"):
        service.image_tokens(data)
