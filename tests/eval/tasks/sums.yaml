# tiny/sums, asked and scored as lm_eval's gsm8k is. The paths start at the project's root.
task: sums
dataset_path: json
dataset_kwargs:
  data_files: {train: tiny/sums/train.jsonl, test: tiny/sums/test.jsonl}
fewshot_split: train
test_split: test
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: "{{answer}}"
generation_kwargs: {until: ["Question:"], do_sample: false, temperature: 0.0}
filter_list:
  - name: strict-match
    filter:
      - {function: regex, regex_pattern: "#### ([0-9]+)"}
      - {function: take_first}
metric_list:
  - {metric: exact_match, aggregation: mean, higher_is_better: true, regexes_to_ignore: ["(?s).*#### "]}
