"""Planning and starting a spaCy pipeline."""

import importlib.machinery
import shutil
import sys
from types import SimpleNamespace

import pytest
import spacy

from tests.support.devices import GIB, describe_machine
from tests.support.pipelines import ruled, save
from workers.checkpoint import hub
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.model import spacy_pipeline
from workers.plan import doctor, plan


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(ruled(), tmp_path_factory.mktemp("pipeline"))


def start(model, **settings):
    (launch,) = plan([ModelSettings(model=str(model), **{"devices": "cpu"} | settings)], alone=True)
    return spacy_pipeline.start(launch)


def test_the_fingerprint_follows_the_files_and_not_their_place(folder, tmp_path):
    copy, other = shutil.copytree(folder, tmp_path / "copy"), save(ruled(), tmp_path / "other")
    patterns = tmp_path / "other/entity_ruler/patterns.jsonl"
    patterns.write_text(patterns.read_text().replace("Paris", "Parma"))
    first, same, different = (start(each).handshake.fingerprint for each in (folder, copy, other))
    assert first == same != different


def test_new_words_are_not_kept(folder):
    runner = start(folder).engine.runner
    before = len(runner.nlp.vocab.strings)
    assert runner.entities(["qwzx Paris vbnm"]) == [b'[["LOC",5,10]]']
    assert len(runner.nlp.vocab.strings) == before


def test_a_lemmatizer_keeps_only_the_last_batchs_words():
    nlp, tables = spacy.blank("en"), spacy.lookups.Lookups()
    for name in ("lemma_rules", "lemma_exc", "lemma_index"):
        tables.add_table(name, {"noun": [["s", ""]]} if name == "lemma_rules" else {})
    nlp.add_pipe("attribute_ruler").add([[{}]], {"POS": "NOUN"})
    lemmatizer = nlp.add_pipe("lemmatizer", config={"mode": "rule"})
    lemmatizer.initialize(lookups=tables)
    for text in ("cats dogs", "owls"):
        spacy_pipeline.SpacyRunner(nlp).entities([text])
    assert list(lemmatizer.cache.values()) == [["owl"]]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quantize": "int8"}, "--quantize int8 can't apply"),
        ({"task": "embed"}, "--task embed can't apply"),
        ({"dtype": "bf16"}, "--dtype bfloat16 can't apply"),
        ({"revision": "main"}, "--revision main can't apply"),
        ({"pad_id": 0}, "--pad-id 0 can't apply"),
        ({"devices": "cpu+cpu"}, "can't be split"),
        ({"max_context": 10**6 + 1}, "at most 1000000"),
        ({"max_memory": "1KiB"}, "raise --max-memory"),
    ],
)
def test_settings_that_cannot_apply_are_refused(folder, settings, words):
    with pytest.raises(StartupError, match=words):
        start(folder, **settings)


def test_a_generators_setting_gets_a_warning(folder):
    (warning,) = start(folder, kv_memory="1GiB").handshake.deployment.warnings
    assert warning.startswith("--kv-memory has no effect")


def test_a_pipeline_must_set_entities(tmp_path):
    start(save(ruled("span_ruler", annotate_ents=True), tmp_path / "entities"))
    spans = save(ruled("span_ruler"), tmp_path / "spans")
    with pytest.raises(StartupError, match=r"finds no entities.*\(span_ruler\)"):
        start(spans)
    with pytest.raises(StartupError, match="finds no entities"):
        doctor.examine([ModelSettings(model=spans, devices="cpu")], print)


def test_what_is_not_installed_is_named(folder, tmp_path, monkeypatch):
    nlp = ruled()
    nlp.meta["requirements"] = ["their-plugin>=1"]
    save(nlp, tmp_path)
    config = tmp_path / "config.cfg"
    config.write_text(config.read_text().replace('factory = "entity_ruler"', 'factory = "theirs"'))
    with pytest.raises(StartupError, match=r"install their-plugin>=1.*'theirs'"):
        start(tmp_path)
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(StartupError, match="spaCy is not installed"):
        start(folder)


def test_one_on_the_hub_is_not_run(folder, tmp_path, monkeypatch):
    snapshot = hub.Snapshot(shutil.copytree(folder, tmp_path / "snapshot"), "a" * 40)
    monkeypatch.setattr(hub, "fetch", lambda *arguments: snapshot)
    with pytest.raises(StartupError, match="install its package or download its folder"):
        start("owner/pipeline")


@pytest.mark.parametrize("trusted", [False, True])
def test_only_a_trusted_pipeline_reaches_the_hub(folder, trusted, monkeypatch):
    monkeypatch.setattr(hub, "environment", dict)
    (launch,) = plan([ModelSettings(model=folder, devices="cpu", trust_remote_code=trusted)])
    assert launch.environment.get("HF_HUB_OFFLINE") == (None if trusted else "1")


def test_doctor_says_whether_it_fits(folder):
    lines = []
    assert doctor.examine([ModelSettings(model=folder, devices="cpu")], lines.append)
    assert lines[-1].endswith("of weights: entity_ruler")
    assert not doctor.examine([ModelSettings(model=folder, devices="cpu", max_memory="1KiB")], lines.append)


def test_each_gpu_gets_a_replica_and_never_the_cpu_in_silence(folder, monkeypatch):
    describe_machine(monkeypatch, 4, 4)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(StartupError, match=r"needs CuPy.*--devices cpu"):
        plan([ModelSettings(model=folder)])

    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("cupy", None)))
    launches = plan([ModelSettings(model=folder), ModelSettings(model=folder, name="other", devices="cuda:1")])
    assert [launch.label for launch in launches] == ["cuda:0", "cuda:1", "cuda:1"]
    assert GIB < launches[1].memory["cuda:0"] < 2 * GIB
    monkeypatch.setattr("thinc.util.has_gpu", False)  # a CuPy that doesn't work
    monkeypatch.setattr(spacy, "load", None)
    with pytest.raises(StartupError, match="spaCy can't use cuda:1"):
        spacy_pipeline.start(launches[1])
