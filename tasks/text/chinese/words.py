"""Chinese characters and words: how a text is cut, and the function words that attacks treat apart."""

from quintain.core.errors import require

CONJUNCTIONS = ("和", "与", "及", "或", "、")
CLAUSE_MARKS = "，。；！？,;!?\n"
FILLERS = ("其实", "话说", "另外", "说来")
STOP_WORDS = "的地得了着过吗呢吧啊呀"


def is_chinese(token: str) -> bool:
    """Whether it is one unified ideograph."""
    return len(token) == 1 and "一" <= token <= "鿿"


def segment(text: str) -> list[tuple[str, int, int]]:
    """Each word with its start and end, as jieba cuts them."""
    return list(require("rjieba", "text").tokenize(text))
