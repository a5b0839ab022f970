"""Each markup's headings are found, and nothing else is taken for one."""

import pytest

from storage.markup import marks_of


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("source", "text", "headings"),
    [
        ("a.md", "# One <!-- no toc -->\n<!--\n# Old\n```\n-->\n<!-- a -->\n## Two\n", [(1, "One"), (2, "Two")]),
        (None, "<!-- draft\nOld\n===\nend -->\n\n```\n<!--\n```\nOne\n===\n", [(1, "One")]),
        ("a.rst", "####\n Top\n####\n\nOne\n***\n\n``davit`` settings\n-----\n\n:mod:`a`\n********\n\nGo\n++\n",
         [(1, "Top"), (2, "One"), (3, "davit settings"), (2, "a"), (4, "Go")]),
        ("a.RST", "Text\n::\n\n  Code\n  ----\n\n# no\n\n-----\n\n== ==\na  b\n== ==\n\n~~~~\nOne\n~~~~\n",
         [(1, "One")]),
        ("a.adoc", "= Top\n\n[source]\n----\n# a\nrestart\n----\n\n....\n== b\n....\n////\n== c\n////\n== One\n",
         [(1, "Top"), (2, "One")]),
        ("a.adoc", "Run this now:\n----\nls\n----\n\n====\nNote\n====\n\nLegacy\n------\n", [(2, "Legacy")]),
        ("a.org", "#+TITLE: Top\n# a\n* One :x:y:\n#+BEGIN_SRC sh\n# b\n* c\n#+end_src\nText\n-----\n** Two\n*bold*\n",
         [(0, "Top"), (1, "One"), (2, "Two")]),
    ],
)  # fmt: skip
def test_headings(source, text, headings, ending):
    marks = marks_of(text.replace("\n", ending), source)
    assert [(mark.level, mark.heading) for mark in marks if mark.heading] == headings
