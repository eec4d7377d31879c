"""Tiny random classifiers, rerankers and taggers equal their reference pipelines; tasks are detected."""

import re

import pytest
import torch
from sentence_transformers import CrossEncoder
from transformers import AutoConfig, BertTokenizer, ByT5Tokenizer, pipeline

from tests.support.encoders import PEOPLE, PLACES, TEXTS, news, post, save_encoder, wordpiece_tokenizer
from tests.support.engines import start_service
from tests.support.tokenizers import sentencepiece_tokenizer
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.model.loading.tasks import detect_task
from workers.protocol.messages import InferRequest, Input

SEQUENCE, TOKEN = "ForSequenceClassification", "ForTokenClassification"
BIO = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))


def assert_classifies_as_the_pipeline(folder, texts=TEXTS, pad_id=None):
    reference = pipeline("text-classification", str(folder), top_k=None)
    if pad_id is not None:
        reference.model.config.pad_token_id = pad_id
    data = post(start_service(folder, pad_id=pad_id), "/classify", input=texts).json()["data"]
    for item, expected in zip(data, reference(texts), strict=True):
        assert item["labels"] == [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in expected]
        in_order = sorted(expected, key=lambda each: reference.model.config.label2id[each["label"]])
        assert item["probs"] == pytest.approx([each["score"] for each in in_order], abs=1e-4)
        assert (item["label"], item["num_classes"]) == (expected[0]["label"], len(expected))


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
@pytest.mark.parametrize("model_type", ["bert", "distilbert", "modernbert"])
def test_classifiers(tmp_path, model_type, problem):
    tokenizer = wordpiece_tokenizer(model_input_names=["input_ids", "attention_mask"])
    save_encoder(tmp_path, SEQUENCE, model_type, tokenizer, num_labels=3, problem_type=problem)
    assert_classifies_as_the_pipeline(tmp_path)


@pytest.mark.parametrize(("stated", "flag"), [(None, None), (0, None), (0, 2)])
def test_a_decoder_classifies_by_its_last_token_however_it_is_padded(tmp_path, stated, flag):
    save_encoder(tmp_path, SEQUENCE, "llama", sentencepiece_tokenizer(), num_labels=3, pad_token_id=stated)
    assert_classifies_as_the_pipeline(tmp_path, [*TEXTS, "ends in <unk>", "ends in </s>"], pad_id=flag)


@pytest.mark.parametrize("labels", [1, 2])
def test_a_reranker_truncates_pairs_as_sentence_transformers_does(tmp_path, labels):
    save_encoder(tmp_path / "base", SEQUENCE, num_labels=labels, max_position_embeddings=32)
    reference = CrossEncoder(str(tmp_path / "base"), device="cpu")
    reference.save(str(tmp_path / "model"), create_model_card=False)
    service = start_service(tmp_path / "model", task=None if labels == 1 else "rerank")
    for query in ("cat", TEXTS[1]):
        scores = reference.predict([(query, text) for text in [*TEXTS, ""]], apply_softmax=labels == 2)
        results = post(service, "/v1/rerank", query=query, documents=[*TEXTS, ""], truncate=True).json()["results"]
        expected = dict(enumerate(scores if labels == 1 else scores[:, 1]))
        assert {each["index"]: each["relevance_score"] for each in results} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("strategy", ["first", "simple"])
def test_a_tagger(tmp_path, strategy):
    save_encoder(tmp_path, TOKEN, id2label=BIO)
    data = post(start_service(tmp_path), "/classify", input=TEXTS, aggregation_strategy=strategy).json()["data"]
    expected = pipeline("ner", str(tmp_path), aggregation_strategy=strategy)(TEXTS)
    assert sum(map(len, expected)) > len(TEXTS)
    assert [[(e["label"], e["start"], e["end"], e["score"]) for e in item["entities"]] for item in data] == [
        [(e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-4)) for e in entities]
        for entities in expected
    ]


def save_name_tagger(folder, text):
    """Its layers add nothing, and each word's embedding spells its label. So it knows the names, and only those."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(re.findall(r"\w+|\.", text)))]
    tokenizer = BertTokenizer(
        vocab={word: at for at, word in enumerate(words)}, do_lower_case=False, model_max_length=512
    )
    model = save_encoder(folder, TOKEN, tokenizer=tokenizer, id2label=BIO, max_position_embeddings=512)
    labels = {
        word: first + (at > 0)
        for first, names in [(1, PEOPLE), (3, PLACES)]
        for name in names
        for at, word in enumerate(name.split())
    }
    for name, parameter in model.named_parameters():
        parameter.data.mul_("LayerNorm" in name)
    model.classifier.weight.data.fill_diagonal_(0.5)
    for at, word in enumerate(words):
        model.get_input_embeddings().weight.data[at, labels.get(word, 0)] = 1
    model.save_pretrained(folder)


def test_a_tagger_loses_no_entity_in_5000_words(tmp_path):
    save_name_tagger(tmp_path, text := news(5000))
    (item,) = post(start_service(tmp_path), "/classify", input=text).json()["data"]
    expected = pipeline("ner", str(tmp_path), aggregation_strategy="first", stride=128)(text)
    assert [(e["label"], e["start"], e["end"], e["score"]) for e in item["entities"]] == [
        (e["entity_group"], e["start"], e["end"], pytest.approx(e["score"], abs=1e-4)) for e in expected
    ]
    assert [(e["label"], e["start"], e["end"]) for e in item["entities"]] == [
        ("PER" if name[0] in PEOPLE else "LOC", *name.span()) for name in re.finditer("|".join(PEOPLE + PLACES), text)
    ]


def test_a_tagger_needs_offsets(tmp_path):
    save_encoder(tmp_path, TOKEN, tokenizer=ByT5Tokenizer())
    with pytest.raises(StartupError, match="offsets"):
        start_service(tmp_path)


def run(engine, *batches, **fields):
    replies = [engine.submit(InferRequest(inputs=inputs, **fields)) for inputs in batches]
    while engine.step():
        pass
    return [reply.result(0) for reply in replies]


@pytest.mark.parametrize(("head", "labels"), [("", 2), (SEQUENCE, 1), (SEQUENCE, 3), (TOKEN, 3)])
def test_no_tensor_is_made_on_the_default_device(tmp_path, head, labels):
    save_encoder(tmp_path, head, num_labels=labels)
    engine = start_service(tmp_path).engine
    if pooler := engine.runner.pooler:
        pooler.modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    inputs = [Input(ids=[2, 9, 3], types=[0, 0, 0]), Input(ids=[2, 9, 3, 8, 3], types=[0, 0, 0, 1, 1])]
    (expected,) = run(engine, inputs)
    with torch.device("meta"):  # a tensor made there has no values, so using it fails
        (reply,) = run(engine, inputs)
    assert len(reply.outputs) == 2 and reply.outputs == expected.outputs


def test_output_that_is_not_finite_fails_only_its_request(tmp_path):
    model = save_encoder(tmp_path)
    poison = wordpiece_tokenizer().convert_tokens_to_ids("Q")
    model.get_input_embeddings().weight.data[poison] = torch.nan
    model.save_pretrained(tmp_path)
    service = start_service(tmp_path)
    bad, good = run(service.engine, [Input(ids=[2, 3]), Input(ids=[2, poison, 3])], [Input(ids=[2, 9, 3])])
    assert service.engine.stats.steps == 1
    assert (bad.failed, good.error, len(good.outputs)) == (1, None, 1)
    response = post(service, "/v1/embeddings", input=["a long text", "Q", "b c"])
    assert response.status_code == 500
    assert response.json()["error"]["message"].startswith("`input[1]` failed. The model's output was not finite")


def test_an_input_that_the_model_rejects_fails_only_its_request(tmp_path):
    save_encoder(tmp_path)
    bad, good = run(start_service(tmp_path).engine, [Input(ids=[2, 9999, 3])], [Input(ids=[2, 9, 3])])
    assert "IndexError" in bad.error
    assert (good.error, len(good.outputs)) == (None, 1)


def detect(folder, model_type, architecture, task=None, **config):
    config = AutoConfig.for_model(model_type, architectures=architecture and [architecture], **config)
    return detect_task(config, folder, ModelSettings(model="tiny", task=task))


@pytest.mark.parametrize(
    ("model_type", "architecture", "options", "task"),
    [
        ("llama", "LlamaForCausalLM", {}, "generate"),
        ("llama", "LlamaForCausalLM", {"task": "embed"}, "embed"),
        ("llama", "LlamaModel", {}, "embed"),
        ("gpt2", "GPT2Model", {}, "generate"),
        ("gpt2", None, {}, "generate"),
        ("t5", "T5ForConditionalGeneration", {}, "generate"),
        ("t5", "T5EncoderModel", {}, "embed"),
        ("bart", "BartModel", {}, "generate"),
        ("bert", "BertModel", {}, "embed"),
        ("bert", "BertLMHeadModel", {"is_decoder": True}, "generate"),
        ("bert", "BertForMaskedLM", {"task": "embed"}, "embed"),
        ("bert", f"Bert{SEQUENCE}", {"num_labels": 1}, "rerank"),
        ("bert", f"Bert{SEQUENCE}", {"num_labels": 1, "task": "classify"}, "classify"),
        ("qwen2", f"Qwen2{SEQUENCE}", {}, "classify"),
        ("bert", f"Bert{TOKEN}", {}, "tag"),
    ],
)
def test_task_detection(tmp_path, model_type, architecture, options, task):
    assert detect(tmp_path, model_type, architecture, **options) == task


@pytest.mark.parametrize(
    ("model_type", "architecture", "options", "reason"),
    [
        ("bert", "BertForMaskedLM", {}, "--task embed"),
        ("bert", "BertModel", {"task": "generate"}, "writes no text"),
        ("bert", "BertModel", {"task": "tag"}, "no trained head"),
        ("bert", f"Bert{SEQUENCE}", {"task": "rerank", "num_labels": 3}, "--task classify"),
        ("bart", "BartModel", {"task": "embed"}, "encoder-decoders"),
    ],
)
def test_a_task_that_the_model_cannot_do_is_refused(tmp_path, model_type, architecture, options, reason):
    with pytest.raises(StartupError, match=reason):
        detect(tmp_path, model_type, architecture, **options)
