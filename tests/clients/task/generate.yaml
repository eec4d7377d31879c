include: _facts
task: facts_generate
output_type: generate_until
doc_to_text: question
doc_to_target: " {{choices[answer]}}"
generation_kwargs:
  until: [".", ",", "\n"]
  do_sample: false
  max_gen_toks: 8
metric_list:
  - metric: exact_match
    ignore_punctuation: true
