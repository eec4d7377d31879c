"""Models that read a text once and write none: embedders, rerankers, classifiers and taggers."""
