# tiny/sums as a choice between the answer and a wrong one, which lm_eval scores by log-likelihood.
task: sums_choice
dataset_path: json
dataset_kwargs:
  data_files: {train: tiny/sums/train.jsonl, test: tiny/sums/test.jsonl}
fewshot_split: train
test_split: test
output_type: multiple_choice
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_choice: "{{[answer, answer | replace('=', '=1')]}}"
doc_to_target: 0
metric_list:
  - {metric: acc, aggregation: mean, higher_is_better: true}
