"""The word tokens that the text ResNet reads."""

import re
from collections import Counter
from collections.abc import Iterable

PAD, UNKNOWN = 0, 1
MAX_WORDS = 70
MIN_COUNT = 5


def tokenize(text: str, max_words: int = MAX_WORDS) -> list[str]:
    """The first lower-case words and punctuation marks of ``text``.

    >>> tokenize('"Great" app;<br />isn\\'t it?')
    ['great', 'app', 'isn', "'", 't', 'it', '?']
    """
    spaced = re.sub(r"[;:]|<br />", " ", text.lower().replace('"', ""))
    return re.findall(r"['.,()!?]|[^\s'.,()!?]+", spaced)[:max_words]


def build_vocabulary(texts: Iterable[str]) -> list[str]:
    """``<pad>``, ``<unk>``, then the tokens seen at least five times, commonest first.

    >>> build_vocabulary(["a b"] * 4 + ["a"])
    ['<pad>', '<unk>', 'a']
    """
    counts = Counter(word for text in texts for word in tokenize(text))
    common = (word for word, count in counts.most_common() if count >= MIN_COUNT)
    return list(dict.fromkeys(["<pad>", "<unk>", *common]))
