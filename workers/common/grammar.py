"""What the gateway, which checks a grammar, and the worker, which enforces it, must agree on."""

from llguidance import LLParserLimits

# The first line of a grammar whose answer loses its leading space when decoded, as in SentencePiece.
DROPS_SPACE = "// The first token's leading space is no part of the text.\n"

# The model chooses how to spell fixed text. To force the usual spelling, llguidance would call the tokenizer
# during a step, holding the GIL, and would read ahead through a fixed text of any length.
OPTIONS = '%llguidance {"no_forcing": true}\n'

# llguidance's own limits bound the work on one mask. Its verbose errors would quote the answer and the grammar.
# Each optional property of an object takes four items in a row of the parser.
LIMITS = LLParserLimits(max_items_in_row=10_000, verbose_errors=False)
