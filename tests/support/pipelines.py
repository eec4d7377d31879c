"""Small spaCy pipelines, built by the tests."""

import random

import spacy
from spacy.training import Example

NAMES = {"PER": ["Ada Lovelace", "Zoë", "Grace Brewster Hopper"], "LOC": ["Paris", "São Paulo", "東京"]}
WORDS = ["we", "met", "🙂", "near", "the", "café,", "and\n", "then", "left."]


def story(seed, names):
    """A text with so many names, and where they are."""
    rng, text, spans = random.Random(seed), "", []
    for _ in range(names):
        text += " ".join(rng.choices(WORDS, k=rng.randint(1, 4))) + " "
        name = rng.choice(NAMES[label := rng.choice(list(NAMES))])
        spans.append((len(text), len(text) + len(name), label))
        text += name + " "
    return text, spans


def trained():
    """A statistical recogniser that has learnt `NAMES`."""
    spacy.util.fix_random_seed(0)
    nlp = spacy.blank("xx")
    nlp.add_pipe("ner", config={"model": {"tok2vec": {"width": 32, "depth": 1, "embed_size": 200}}})
    stories = [story(seed, 4) for seed in range(8)]
    examples = [Example.from_dict(nlp.make_doc(text), {"entities": spans}) for text, spans in stories]
    optimizer = nlp.initialize(lambda: examples)
    optimizer.learn_rate = 0.01
    for _ in range(25):
        nlp.update(examples, sgd=optimizer)
    return nlp


def ruled(component="entity_ruler", label="LOC", **config):
    nlp = spacy.blank("xx")
    nlp.add_pipe(component, config=config).add_patterns([{"label": label, "pattern": "Paris"}])
    return nlp


def save(nlp, folder):
    folder.parent.mkdir(parents=True, exist_ok=True)
    nlp.to_disk(folder)
    return str(folder)


def expected(nlp, text):
    return [
        {"label": span.label_, "score": 1, "start": span.start_char, "end": span.end_char, "text": span.text}
        for span in nlp(text).ents
    ]
