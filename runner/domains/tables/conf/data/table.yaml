# @reads *
# Your own table: CSV, TSV, Parquet, JSON Lines or xlsx. Needs data.path and data.target.
_target_: runner.domains.tables.reader.load_table
path: ???
target: null            # a column, or a list for regression and multilabel
val_path: null
test_path: null
split: ${split}
task: ${facts.task}
rare_positive: ${facts.rare_positive}

positive: null          # the positive one of two classes; with task=binary, null is the yes or the rare one
target_transform: null  # log or log1p: a regression is trained on that scale
weight: null            # a column of sample weights
group: null             # rows that share this column's value stay in one split
time: null              # the latest rows by this column become val and test
features: null          # use only these columns
drop: []

numeric: []             # columns whose type is not to be inferred
categorical: []
date: []
text: []
clip: true              # numbers and dates are held near their training range
max_categories: 100     # one-hot values of a column; rarer ones are told apart by their mean target
text_features: null     # hash buckets for a text column; null fits them to the data

# Read by the language plug-in. A plug-in's options needn't be listed here to be set.
pretrained: ${oc.select:model.hf_processor,null}  # with model=hf, its tokenizer reads the text
max_length: null        # tokens kept of a row; null is the model's limit, up to 512
prompt: null            # with task=causal_lm or seq2seq: the column, or columns, that target answers
messages: null          # in place of both: a column of chats
template: null          # the prompt's wording, such as "Question: {prompt} Answer:"
chat: null              # whether a prompt goes through the model's chat template; null if it has one
# system, tools, history and chat_template_kwargs name those columns of a chat; false ignores one
# query, document and negative name the columns of task=embedding

missing: []             # more spellings of "no value", such as -999
missing_target: error   # or drop
unseen_label: error     # or drop: rows of other files with a label that data.path lacks

sheet: null             # null detects each of these from the file
header: null            # the header's line number, or false for none
delimiter: null
decimal: null           # point or comma
encoding: null
date_order: null        # dmy, mdy or ymd
quoted: true            # false reads quotation marks as ordinary characters
skip: []                # line numbers of data.path to leave out
revision: 4             # the rules that settle guesses; a stored run keeps its own
