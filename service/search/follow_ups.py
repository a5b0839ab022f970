"""What to search for in a conversation, whose last question may not name its subject."""

from collections.abc import Sequence

import regex

from storage.search.languages import ENGLISH, language_of
from storage.search.terms import UNSPACED, words_of

# For each language: how a question opens that goes on from another, and the words that point back to it.
_CUES = {
    ENGLISH: (
        "and|but|also|what about|how about",
        r"it|its|this|these|those|they|them|their|he|him|his|she|her|same|(that|there|then|one)\W*$"
        "|(is|was|does|did|do|can|will|would) that",
    ),
    "german": (
        "und|aber|auch|was ist mit",
        r"(?<!gibt |gab )es|er|ihn|ihm|ihr\w*|seine\w*|dies\w*|dort|da(für|von|mit|zu|bei|rauf)"
        r"|(?-i:sie|das(?! \p{Lu}))",
    ),
    "french": ("et|mais|aussi", "(?<!y a-t-|faut-)ils?|elles?|cela|ça|cet|cette|ces|celui|celle|son|sa|ses|leurs?|lui"),
    "spanish": ("y|pero|también", r"es[aeo]s?|est[aeo]s?|él|ell[aos]s?|sus?|allí|\w+[aei]rl[aoe]s?|lo"),
    "italian": ("e|ma|anche", r"quest[aeio]|quell[aeio]|ess[aeio]|su[aeo]|suoi|loro|lì|\w+[aei]rl[aeio]"),
    "portuguese": ("e|mas|também", r"iss?t?o|ess[ae]s?|est[ae]s?|d?el[ae]s?|seus?|suas?|lá|l[ao]s?"),
    "dutch": ("en|maar|ook", r"dit|deze|hij|zij|ze|hem|haar|hun|daar\w*|er(van|mee|voor)|(het|dat|die)\W*$"),
    "swedish": ("och|men", "den|det|dess|detta|denna|dem|deras|han|hon|där"),
    "danish": ("og|men", "den|det|dens|dette|denne|dem|deres|han|hun"),
    "polish": ("a|i|ale", "to|ten|ta|tego|on|ona|ono|oni|go|jego|jej|ją|ich|tam"),
    "turkish": ("peki|ya|ama", r"o|bu|onu\w*|bunu\w*|onlar\w*|orada"),
    "russian": ("а|и|но", r"он[аио]?|н?его|н?е[её]|н?их|н[её]м|эт\w{1,3}|там|туда"),
    "arabic": ("وماذا|وكم|وما|ولكن", "هذا|هذه|ذلك|تلك|هناك|له|لها|فيه|فيها|منه|منها"),
    "chinese": ("那|还有|另外", "它|他|她|这|那|其(?![他它])|该|此|呢"),
    "japanese": ("では|じゃあ|そして", "それ|その|そこ|これ|この|彼"),
    "korean": ("그럼|그러면|그리고", "그것|그건|그거|이것|이건|거기|그의"),
}
_EDGE = rf"(?:\b|(?<=[{UNSPACED}])|(?=[{UNSPACED}]))"
_REFERS_BACK = {
    name: regex.compile(rf"(?i)^\W*(?:{opening}){_EDGE}|{_EDGE}(?:{pointing}){_EDGE}|{_EDGE}(?:{pointing})$")
    for name, (opening, pointing) in _CUES.items()
}
_WORD = regex.compile(rf"[{UNSPACED}]{{1,2}}|[^\s{UNSPACED}\p{{P}}]\S*")
_FEW_WORDS, _LONGEST_FOLLOW_UP = 3, 200  # words; characters
_TURNS_BACK = 3
_LESSER_WEIGHT = 0.25
_ENDS_READ = 1024  # characters at each end of a long text


def search_texts(questions: Sequence[str]) -> list[tuple[str, float]]:
    """Texts and their weights, the heavier first: the last question alone, and behind the ones before it.

    A question that seems to refer back counts mostly with them, and any other mostly by itself.
    """
    *earlier, last = map(_ends, questions[-_TURNS_BACK - 1 :])
    if not earlier:
        return [(last, 1)]
    cues = _REFERS_BACK.get(language_of(words_of(f"{earlier[-1]} {last}")), _REFERS_BACK[ENGLISH])

    def refers_back(text: str) -> bool:
        few = len(text) <= 8 * _FEW_WORDS and len(_WORD.findall(text)) <= _FEW_WORDS
        return few or (len(text) <= _LONGEST_FOLLOW_UP and bool(cues.search(text)))

    subject = max((index for index, text in enumerate(earlier) if not refers_back(text)), default=0)
    together = "\n".join([*earlier[subject:], last])
    return [(together, 1), (last, _LESSER_WEIGHT)] if refers_back(last) else [(last, 1), (together, _LESSER_WEIGHT)]


def _ends(text: str) -> str:
    return text if len(text) <= 2 * _ENDS_READ else f"{text[:_ENDS_READ]} {text[-_ENDS_READ:]}"
