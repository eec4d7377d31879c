include: _facts
task: facts_perplexity
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{question}} {{choices[answer]}}"
metric_list:
  - metric: bits_per_byte
