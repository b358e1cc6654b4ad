import gzip
import json

import pytest
import torch
import transformers
from seqeval.metrics import f1_score

import runner
from runner.common import findings
from runner.errors import DataError

pytestmark = pytest.mark.needs("language")

SENTENCES = [
    [("#", "O"), ("Zürich", "B-LOC"), ("bank", "I-LOC"), ("#fee", "O")],
    [("my", "O"), ("card", "B-OBJ"), ("\u200b", "O")],
    [("help", "O")],
]


def load_conll(*arguments, **options):
    from runner.domains.language.conll import load_conll

    return load_conll(*arguments, **options)


def written(line, between="\n", before=""):
    blocks = ["".join(line(n, *pair) + "\n" for n, pair in enumerate(s, 1)) for s in SENTENCES]
    return before + between.join(blocks)


def tabbed(number, word, tag):
    return f"{word}\t{tag}"


def read(file, **options):
    splits = load_conll(file, pretrained="bert", split={"val": 0}, **options)
    rows = (splits.train[row] for row in range(len(splits.train)))
    return splits.classes, [{key: value.tolist() for key, value in row.items()} for row in rows]


FORMS = {
    "spaces": written(lambda n, word, tag: f"{word}  {tag} ").encode(),
    "a tab on the blank lines": written(tabbed, "\t\n").encode(),
    "several blank lines": (written(tabbed, "\n \n\n", "\n") + "\n\n").encode(),
    "Windows": written(tabbed).replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": written(tabbed).encode("utf-16"),
    "gzip": gzip.compress(written(tabbed).encode()),
    "2003": written(
        lambda n, word, tag: f"{word} NN I-NP {tag}", before="-DOCSTART- -X- -X- O\n\n"
    ).encode(),
    "numbered": written(lambda n, word, tag: f"{n}\t{word}\t{tag}", "\n# a note\n").encode(),
}
FORMS["universal"] = written(
    lambda n, word, tag: (
        ("1-2\tboth" + "\t_" * 8 + "\n") * (n == 1) + f"{n}\t{word}\t_\t{tag}" + "\t_" * 6
    ),
    "\n# text = one two three four five six seven\n",
).encode()


@pytest.mark.parametrize("form", FORMS)
def test_files_as_they_come_read_alike(project, tiny, form):
    tiny("bert")
    project.write("clean.conll", written(tabbed))
    (project.path / "other.txt").write_bytes(FORMS[form])
    assert read("other.txt") == read("clean.conll")


def test_each_tag_is_on_the_first_token_of_its_word(project, tiny):
    tiny("bert")
    project.write("a.conll", written(tabbed))
    classes, rows = read("a.conll")
    assert classes == ["O", "B-LOC", "I-LOC", "B-OBJ"]
    tokenizer = transformers.AutoTokenizer.from_pretrained("bert")
    for sentence, row in zip(SENTENCES, rows, strict=True):
        theirs = tokenizer("".join(f" {word}" for word, _ in sentence))
        assert row["input_ids"] == theirs.input_ids
        starts = [n for n, token in enumerate(theirs.tokens()) if token.startswith("Ġ")]
        tagged = {n: classes[label] for n, label in enumerate(row["labels"]) if label >= 0}
        assert tagged == dict(zip(starts, (tag for _, tag in sentence), strict=True))
    with findings.recording() as found:
        parts = read("a.conll", max_length=8)[1]
    assert found[0][0] is None and "1 train sentence of 3 into parts of 8 tokens" in found[0][1]
    tags = [
        [label for row in each for label in row["labels"] if label >= 0] for each in (rows, parts)
    ]
    assert tags[0] == tags[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\tO\nb\nc\tB-X\nd\tO\n", "line 2: 'b' has 1 column, and the others 2"),
        ("just\nwords\n", "not in CoNLL's form"),
        ("".join(f"O\tword{n}\n" for n in range(30)), "doesn't look like tags.*data.tag_column=1"),
        (" \n", "is empty"),
    ],
)
def test_bad_files(project, text, message):
    project.write("a.conll", text)
    with pytest.raises(DataError, match=message):
        read("a.conll")


def test_sentences_that_are_mostly_cut_and_a_doubtful_column_stop(project, tiny):
    tiny("bert")
    project.write("long.conll", written(tabbed, between=""))
    with pytest.raises(findings.CheckError, match="(?s)Raise data.max_length.*cut_sentences"):
        read("long.conll", max_length=8)
    project.write("two.conll", written(lambda n, word, tag: f"{word}\t{tag}\t{tag}"))
    with pytest.raises(findings.CheckError, match="data.tag_column=2 or data.tag_column=3"):
        read("two.conll")
    assert len(read("two.conll", tag_column=2)[1]) == 3


def test_copies_of_a_sentence_stay_in_one_split(project, tiny):
    tiny("bert")
    sentences = ["my\tO\n" * length + "card\tB-OBJ\n" for length in range(20)]
    project.write("a.conll", "\n".join(sentences * 2))
    splits = load_conll("a.conll", pretrained="bert").values()
    train, val = ({len(data[n]["labels"]) for n in range(len(data))} for data in splits)
    assert (len(train), len(val), train & val) == (16, 4, set())


@pytest.mark.slow
def test_predictions_are_by_word_and_scored_as_seqeval_does(project, tiny, train, predict):
    project.write("a.conll", "\n".join([written(tabbed)] * 4))
    project.write("b.conll", written(tabbed).replace("B-OBJ", "B-LOC"))
    words = (*tiny("bert"), "data=conll", "data.path=a.conll", "data.val_path=b.conll")
    words += ("allow=[held_out_copies]",)
    found = train(
        *words, "optimizer.lr=2e-2", "trainer.epochs=15", "hooks.evaluate.every=15"
    ).metrics
    rows = predict("b.conll")
    assert [row["word"] for row in rows] == [word for each in SENTENCES for word, _ in each]
    tags = [[row["prediction"] for row in rows if row["sentence"] == n] for n in (1, 2, 3)]
    true = [[tag.replace("OBJ", "LOC") for _, tag in each] for each in SENTENCES]
    assert found["val/chunk_f1"] == f1_score(true, tags) == 0.5

    sentences = [[word for word, _ in each] for each in SENTENCES]
    project.write("words.txt", written(lambda n, word, tag: word))
    project.write("lines.txt", "\n".join(map(" ".join, sentences)))
    project.write("lists.jsonl", "\n".join(json.dumps({"tokens": each}) for each in sentences))
    for file in ("words.txt", "lines.txt", "lists.jsonl"):
        assert predict(file) == rows

    runner.export("run", "out", format="hf", quiet=True)
    model = transformers.AutoModelForTokenClassification.from_pretrained("out")
    samples = load_conll("b.conll", pretrained="bert", split={"val": 0})
    batch = torch.utils.data.default_collate(samples.train.__getitems__([0, 1, 2]))
    assert found["val/loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)
