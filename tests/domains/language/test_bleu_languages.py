import pytest
import sacrebleu

from runner.domains.language.evaluators import TextMatch

ENGLISH = "The cat sat on the mat in 北京 today."


@pytest.mark.parametrize(
    ("reference", "tokenize"),
    [
        (ENGLISH, "13a"),
        ("오늘 날씨가 정말 좋고 바람도 시원 합니다", "13a"),
        ("今天我们用 Python 写了一个很好的小程序。", "zh"),
        ("今日は東京でとても良い天気でした。", "char"),
        ("วันนี้อากาศดีมากและลมเย็นสบาย", "char"),
    ],
)
def test_bleu_suits_the_whole_corpus_however_it_is_divided(reference, tokenize):
    references = ["It is one two three.", reference, reference[2:]]
    texts = ["It is one two four.", reference[:-3], reference[4:] + " so"]
    whole, parts = TextMatch(), [TextMatch() for _ in texts]
    whole.update(texts, references)
    for part, text, wanted in zip(parts, texts, references, strict=True):
        part.update([text], [wanted])
    for part in parts[1:]:
        parts[0].merge(part)
    expected = sacrebleu.corpus_bleu(texts, [references], tokenize=tokenize).score
    assert expected > 0
    assert whole.compute()["bleu"] == parts[0].compute()["bleu"] == pytest.approx(expected)
