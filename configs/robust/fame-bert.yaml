# For a model that already answers SQuAD. Give it --train and --test, in flags or a file of your own.
model: distilbert/distilbert-base-cased-distilled-squad
seq_len: 384
overlap: 128
max_answer_tokens: 16
as_published: [relation_extraction]  # RobustQA's split has four passages on both sides, as it had for FAME-BERT
