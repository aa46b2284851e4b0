"""The words that carry a text's logic and polarity, which the validity rule guards.

The lists are model-written and short. `lexicon.positive` and `lexicon.negative` add to them.
"""

import itertools
import operator
import re
from collections.abc import Iterable

NEGATORS = "不 没 无 未 非 别 莫 勿 否 甭"
CONNECTIVES = """
因为 由于 所以 因此 因而 从而 于是 导致 致使 使得 造成 引起 引发 带动 推动 促使 受到 受益 得益 影响 随着 以致 以至
因 使 致 故 令 但 却 虽 然而 可是 尽管
"""
POSITIVE = """
好 佳 优 棒 赞 爽 美 妙 良 靓 雅 值 爱 喜 乐 笑 香 净 洁 静 暖 舒 满意 不错 干净 整洁 方便 便利 便捷 舒适 舒服 热情 周到
温馨 安静 宽敞 明亮 丰富 丰盛 实惠 划算 便宜 超值 值得 推荐 喜欢 漂亮 豪华 精致 贴心 细心 耐心 亲切 友善 友好 礼貌 专业
感谢 谢谢 感动 高兴 开心 快乐 愉快 幸福 激动 兴奋 欣慰 自豪 惊喜 完美 出色 优秀 一流 可口 齐全 安全 放心 顺利 成功
可以 还行 到位 及时 迅速 合理 气派 大方 清新 惬意 理想 首选 精彩 享受 表扬 称心 满足 利好
"""
NEGATIVE = """
差 坏 烂 糟 脏 臭 吵 破 旧 贵 劣 恶 丑 乱 慢 陋 霉 骗 坑 宰 烦 怒 恨 厌 悲 哭 痛 怕 惨 闷 潮 窄 噪 愤 亏 糙 黑 晕 难
失望 后悔 糟糕 恶劣 恶心 垃圾 简陋 陈旧 破旧 冷漠 冷淡 傲慢 生硬 敷衍 投诉 抱怨 上当 欺骗 麻烦 遗憾 郁闷 气愤 生气
可怕 恐怖 难受 难吃 难闻 异味 蟑螂 蚊子 噪音 嘈杂 拥挤 狭小 昏暗 偏僻 缺点 毛病 离谱 过分 可惜 倒霉 勉强 凑合 一般
伤心 难过 痛苦 害怕 恐惧 担心 焦虑 绝望 无奈 愧疚 委屈 讨厌 失败 危险 欠缺 粗鲁 利空
"""
OPPOSITES = """
大/小 多/少 高/低 长/短 远/近 快/慢 新/旧,老 冷,凉/热,暖 宽/窄 厚/薄 软/硬 亮/暗 早/晚,迟 强/弱 轻/重 深/浅 干/湿 真/假
对/错 是/非 前/后 上/下 内,里/外 进,入/出 来/去 开/关 买,购/卖,售 供/需,求 胜,赢,盈/败,输,亏 生,活/死,亡 易/难 紧/松
涨,升,增,加,扩,提,扬/跌,降,减,缩,落,滑,削 旺/淡 盛/衰 富/穷,贫 正/负,反
"""
_NUMERALS = "零〇一二两三四五六七八九十百千万亿半"
_MEASURES = "个间天晚夜年月日号点分秒次元块角楼层星米斤吨倍成人位张份家岁"
# A lone 一 is a number only before a measure word: 一般, 一边 and 一直 count nothing.
_NUMBER = re.compile(
    rf"\d+(?:[.,:]\d+)*%?|(?<=\d)[-~]|-(?=\d)|[{_NUMERALS}]{{2,}}|一(?=[{_MEASURES}])|[{_NUMERALS.replace('一', '')}]"
)


class Words:
    """Finds the words of a list in a text, including those inside one another."""

    def __init__(self, words: Iterable[str]) -> None:
        self.by_initial: dict[str, list[str]] = {}
        for word in sorted(set(words), key=lambda word: (-len(word), word)):
            self.by_initial.setdefault(word[0], []).append(word)

    def __call__(self, text: str) -> list[tuple[int, str]]:
        by_initial = self.by_initial
        return [
            (at, word)
            for at, initial in enumerate(text)
            if initial in by_initial
            for word in by_initial[initial]
            if text.startswith(word, at)
        ]


class Meaning:
    """Says whether a passage and its edited form differ in negation, number, logic or polarity."""

    def __init__(self, positive: Iterable[str] = (), negative: Iterable[str] = ()) -> None:
        self._negators, self._connectives = Words(NEGATORS.split()), Words(CONNECTIVES.split())
        self._poles = Words([*POSITIVE.split(), *positive]), Words([*NEGATIVE.split(), *negative])
        axes = [[side.split(",") for side in axis.split("/")] for axis in OPPOSITES.split()]
        self._opposites = {pair for first, second in axes for a in first for b in second for pair in ((a, b), (b, a))}
        lists = (self._negators, self._connectives, *self._poles)
        words = [word for each in lists for group in each.by_initial.values() for word in group]
        self.reach = max(map(len, words)) + 1
        """The length of the longest guarded word, with a negator before it."""
        self._singles = {word for word in words if len(word) == 1} | set(_NUMERALS + ".,:%-~")
        self._pairs = {word[at : at + 2] for word in words for at in range(len(word) - 1)}
        self._pairs |= {"一" + measure for measure in _MEASURES}

    def touches(self, before: str, character: str, after: str) -> bool:
        """Whether a character may be part of a guarded word between these neighbours. If not, it can go or come."""
        guarded = character in self._singles or character.isdigit()
        return guarded or before + character in self._pairs or character + after in self._pairs

    def opposed(self, old: str, new: str) -> bool:
        if len(old) == 1 == len(new):
            return (old, new) in self._opposites
        return any((a, b) in self._opposites for a in old if a not in new for b in new if b not in old)

    def objection(self, old: str, new: str, disguised: bool) -> str | None:
        """A `disguised` polar word may vanish, since the reader still sees it. None may appear."""
        if self._untouched(old, new):
            return None
        for name, find in (("a negation", self._negators), ("a connective", self._connectives)):
            if [word for _, word in find(old)] != [word for _, word in find(new)]:
                return f"it changes {name}"
        if _NUMBER.findall(old) != _NUMBER.findall(new):
            return "it changes a number"
        for was, now in zip(self._polarity(old), self._polarity(new), strict=True):
            if now > was or (now < was and not disguised):
                return "it changes polarity"
        return None

    def _untouched(self, old: str, new: str) -> bool:
        """Whether letters were only swapped for letters, away from every guarded word. Most edits are such."""
        return len(old) == len(new) and not any(
            not text[at].isalnum() or self.touches(text[at - 1 : at], text[at], text[at + 1 : at + 2])
            for at in itertools.compress(range(len(old)), map(operator.ne, old, new))
            for text in (old, new)
        )

    def _polarity(self, text: str) -> list[int]:
        """The numbers of positive and negative words. 不好 is negative, and 干净 is one word though it holds 净."""
        counts = [0, 0]
        for pole, find in enumerate(self._poles):
            end = 0
            for at, word in find(text):
                if at + len(word) > end:
                    end = at + len(word)
                    previous = next(filter(str.isalnum, reversed(text[:at])), "")
                    counts[pole ^ (previous in self._negators.by_initial)] += 1
        return counts
