"""Embeddings of tiny random models equal sentence-transformers' own, in a padded batch."""

import json
import string

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import EsmTokenizer

from tests.support.encoders import TEXTS, post, save_encoder
from tests.support.engines import start_service
from tests.support.models import save_tiny
from tests.support.tokenizers import sentencepiece_tokenizer
from workers.common.errors import StartupError

pytestmark = pytest.mark.slow


def embed(service, texts=TEXTS, **fields):
    response = post(service, "/v1/embeddings", input=texts, **fields)
    assert response.status_code == 200, response.text
    return np.array([item["embedding"] for item in response.json()["data"]])


def save_embedder(folder, *later, safe=True, **options):
    save_encoder(folder / "base")
    model = SentenceTransformer(modules=[modules.Transformer(str(folder / "base")), *later], device="cpu", **options)
    model.save(str(folder / "model"), create_model_card=False, safe_serialization=safe)
    return folder / "model"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_matches(folder, texts=TEXTS, **fields):
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1)
    service = start_service(folder)
    np.testing.assert_allclose(embed(service, texts, **fields), expected, atol=1e-4)
    return service


def test_every_pooling_mode(tmp_path):
    service = assert_matches(save_embedder(tmp_path, modules.Pooling(64, modules.Pooling.POOLING_MODES[::-1])))
    assert service.engine.stats.steps == 1


def test_older_files_with_flags_lower_case_and_a_length(tmp_path):
    folder = save_embedder(tmp_path, modules.Pooling(64))
    flags = {f"pooling_mode_{name}": True for name in ("mean_tokens", "max_tokens", "cls_token", "lasttoken")}
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 64, **flags}))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 16, "do_lower_case": True}))
    assert assert_matches(folder, truncate=True).handshake.max_context == 16


@pytest.mark.parametrize("safe", [True, False])
def test_layers_after_the_pooling_and_a_default_prompt(tmp_path, safe):
    dense = [modules.Dense(64, 48, use_residual=True), modules.Dense(48, 32, False, torch.nn.Identity())]
    layers = [modules.Pooling(64, "cls"), *dense, modules.Dropout(), modules.LayerNorm(32), modules.Normalize()]
    options = {"prompts": {"query": "find, "}, "default_prompt_name": "query", "truncate_dim": 24}
    assert_matches(save_embedder(tmp_path, *layers, safe=safe, **options))


def test_dimensions_are_not_normalised_if_the_model_does_not(tmp_path):
    save_encoder(tmp_path)
    service = assert_matches(tmp_path)
    np.testing.assert_array_equal(embed(service, dimensions=5), embed(service)[:, :5])


def test_a_decoder_embeds_with_its_last_token(tmp_path):
    model = save_tiny(tmp_path, pad_token_id=None)
    tokenizer = sentencepiece_tokenizer()
    with torch.no_grad():
        expected = [model.model(torch.tensor([tokenizer.encode(text)]))[0][0, -1] for text in TEXTS]
    np.testing.assert_allclose(embed(start_service(tmp_path, task="embed")), np.array(expected), atol=1e-4)


def test_a_t5_encoder_with_a_python_only_tokenizer(tmp_path):
    (tmp_path / "words").write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", "<mask>", *string.ascii_letters]))
    save_encoder(tmp_path, "ForTextEncoding", "t5", EsmTokenizer(tmp_path / "words"), d_ff=96, initializer_factor=0.5)
    assert not assert_matches(tmp_path).tokenizer.is_fast


def test_a_model_that_padding_would_change_is_not_padded(tmp_path):
    save_encoder(tmp_path, model_type="convbert", embedding_size=64)
    assert "padding changes" in assert_matches(tmp_path).handshake.deployment.runner_reason


@pytest.mark.parametrize("model_type", ["roberta", "mpnet"])
def test_positions_that_start_past_the_pad_id(tmp_path, model_type):
    save_encoder(tmp_path, model_type=model_type, pad_token_id=1, max_position_embeddings=34)
    service = start_service(tmp_path)
    assert embed(service, ["x" * 30]).shape == (1, 64)
    error = post(service, "/v1/embeddings", input="x" * 31).json()["error"]
    assert "maximum context length is 32" in error["message"]
    with pytest.raises(StartupError, match="at most 32"):
        start_service(tmp_path, max_context=33)


def test_many_inputs_come_back_in_order_and_too_many_are_refused(tmp_path, monkeypatch):
    save_encoder(tmp_path)
    texts = [f"{index} {'x' * (index % 7)}" for index in range(600)]  # three slices
    service = assert_matches(tmp_path, texts)
    for limit, said in (("MAX_NUMBERS", "may have 15. Split"), ("MAX_TOKENS", "at most 1000 tokens")):
        monkeypatch.setattr(f"gateway.requests.encode.{limit}", 1000)
        assert said in post(service, "/v1/embeddings", input=texts).json()["error"]["message"]


def test_commas_in_a_text_do_not_count_as_token_ids(tmp_path):
    save_encoder(tmp_path)
    service = start_service(tmp_path)
    long, short = (post(service, "/v1/embeddings", input="1, " * count, truncate=True) for count in (400_000, 100))
    assert long.json()["data"] == short.json()["data"]


def test_the_fingerprint_covers_the_pooling(tmp_path):
    folder = save_embedder(tmp_path, modules.Pooling(64))
    before = start_service(folder).handshake.fingerprint
    edit(folder / "1_Pooling/config.json", pooling_mode="cls")
    assert start_service(folder).handshake.fingerprint != before


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"activation_function": "mine.Swish"}, "mine.Swish"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "2_Dense"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"padding": "max_length"}}}, "processing_kwargs"),
        ("config_sentence_transformers.json", {"default_prompt_name": "absent"}, "damaged"),
    ],
)
def test_what_cannot_be_honoured_stops_start_up(tmp_path, file, changes, named):
    folder = save_embedder(tmp_path, modules.Pooling(64), modules.Dense(64, 8))
    edit(folder / file, **changes)
    with pytest.raises(StartupError, match=named):
        start_service(folder)


def test_an_unknown_module_stops_start_up(tmp_path):
    with pytest.raises(StartupError, match="CNN"):
        start_service(save_embedder(tmp_path, modules.CNN(64, 4, [1]), modules.Pooling(4)))
