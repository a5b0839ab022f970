"""The languages that search tells apart, by their script or their common words.

A passage's terms follow from these tables, so a change to them needs a migration.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import regex

ENGLISH = "english"

# Without accents, as words are compared. Each name is that of its Snowball stemmer, if it has one.
_LATIN = {
    ENGLISH: "a an and are as at be by can did do does for from had has have how i in is it many me my no not of on or "
    "so that the there these this to was were what when where which who why will with would you about because",
    "german": "auch auf aus bei das dass dem den der des die ein eine einem einen einer es fur hat ich im in ist mit "
    "nach nicht sich sind und viele von wann war warum was welche welcher wer werden wie wird wo wurde zu zum zwischen",
    "french": "a au aux avec ce cette combien comment dans de des du elle en est et etait il je la le les ne ou par "
    "pas plusieurs pour pourquoi quand que quel quelle qui sont sur un une toujours",
    "spanish": "a al como con cual cuando cuanto cuantos de del despues donde el en entre es esta fue la las lo los "
    "mas no para pero por porque que quien se su tambien tiene un una y",
    "italian": "a al anche che chi come con cosa da dei del della di dove e gli i il in la le nel nella non per perche "
    "quale quando quanti quanto questo si sono un una viene",
    "portuguese": "a ao as com como da das de depois do dos e em foi mais muito na nao no o onde os para pela pelo por "
    "porque qual quando quantos que quem sao se tambem um uma",
    "dutch": "aan als bij dat de die door een en er het hoe hoeveel ik in is met naar niet ook op te tussen van voor "
    "waar waarom wanneer was wat welke werd wie worden wordt zijn",
    "swedish": "ar att av de den det efter eller en ett fran har hur inte jag med mellan mycket nar och ocksa pa som "
    "till vad var varfor vem vilken",
    "danish": "af at av blev de den det eller en er et fra har hva hvad hvem hvilken hvor hvordan hvorfor ikke jeg med "
    "mellem mellom nar og ogsa pa som til",  # and Norwegian
    "finnish": "ei etta ja joka kanssa koska kuin kuinka kuka mika miksi milloin missa mita mutta myos oli on ovat tai",
    "polish": "ale czy dla dlaczego do gdzie i ile jak jaki jest kiedy kto ktory na nie od oraz po przez sie w z"
    " zostal",
    "czech": "a ale byl byla do jak jako jaky je jsou kde kdo kdy kolik ktere ktery na nebo podle pro proc protoze"
    " se v",
    "hungarian": "a az egy es hany hogy hogyan hol is kozott meg melyik miert mikor nem szerint vagy van volt",
    "turkish": "bir bu cok daha hangi icin ile kac kadar kim nasil neden nedir nerede olan olarak sonra ve veya zaman",
    "indonesian": "adalah akan apa bagaimana berapa dalam dan dari dengan di ini itu kapan ke pada siapa tidak"
    " untuk yang",
}
_BY_SCRIPT = {
    "russian": ("Cyrillic", "и в на не что как это по из для где когда почему сколько который какой после были"),
    "greek": ("Greek", "και το η της του να ειναι οποια επισης μεταξυ"),
    "arabic": ("Arabic", "في من على ما هل كيف الذي التي لماذا عندما خلال"),
    "hindi": ("Devanagari", "है के में की और क्या लेकिन इसलिए"),
    "hebrew": ("Hebrew", "של את על מה איך כאשר יותר אחרי"),
    "thai": ("Thai", "และ ที่ ของ เป็น อะไร"),
    "korean": ("Hangul", "그리고 하지만 어떻게 있습니다"),
    "japanese": ("Hiragana", "です ます 場合 必要 問題 質問 説明"),
    "chinese": ("Han", "的 是 了 在 我们 什么 因为 这个 可以"),
}
COMMON = {
    name: frozenset(words.split()) for name, words in (_LATIN | {n: own for n, (_, own) in _BY_SCRIPT.items()}).items()
}
LATIN = tuple(_LATIN)

_SCRIPTS = regex.compile("|".join(rf"(?P<{name}>\p{{{script}}})" for name, (script, _) in _BY_SCRIPT.items()))
_LANGUAGES_OF = defaultdict[str, list[str]](list)
for _name in LATIN:
    for _word in COMMON[_name]:
        _LANGUAGES_OF[_word].append(_name)


def by_script(word: str) -> str | None:
    """None for a Latin word, and for a script that is not listed."""
    found = None if word.isascii() else _SCRIPTS.match(word)
    return found.lastgroup if found else None


def by_common_words(words: Sequence[str]) -> str:
    """The language of a text's Latin words. It is English unless another has more of them."""
    counts = Counter(name for word in words for name in _LANGUAGES_OF.get(word, ()))
    return max(LATIN, key=counts.__getitem__)


def language_of(words: Sequence[str]) -> str:
    """Of a whole text. Names and terms are often Latin in any language, so a third of the words in a script decide."""
    scripts = Counter(filter(None, map(by_script, words)))
    if 3 * scripts.total() <= len(words):
        return by_common_words(words)
    return "japanese" if scripts["japanese"] else scripts.most_common(1)[0][0]
