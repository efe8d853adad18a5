# An lm-eval task on gsm8k_test.jsonl in the current folder. docs/api.md has the command.
task: gsm8k_likelihood
dataset_path: json
dataset_kwargs: {data_files: {test: gsm8k_test.jsonl}}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{question}}\n{{answer}}"
metric_list: [{metric: bits_per_byte}]
