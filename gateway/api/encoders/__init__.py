"""The routes of models that read a text and write none: embedders, rerankers, classifiers and taggers."""
