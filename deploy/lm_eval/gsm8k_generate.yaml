# An lm-eval task on gsm8k_test.jsonl in the current folder. docs/api.md has the command.
task: gsm8k_generate
dataset_path: json
dataset_kwargs: {data_files: {test: gsm8k_test.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "{{question}}"
doc_to_target: "{{answer.split('#### ')[-1]}}"
generation_kwargs: {until: [], max_gen_toks: 192, temperature: 0}
filter_list: [{name: last, filter: [{function: regex, regex_pattern: "-?[0-9]+", group_select: -1}, {function: take_first}]}]
metric_list: [{metric: exact_match}]
