"""The files of rules/ as test cases."""

import json
import re
from typing import NamedTuple

import numpy as np

from tests.support import MASK_STYLES, ROOT, feed_for, rule

_NEAR_MISS = re.compile(r"# near miss: (.*)\n#   becomes: (.*)\n#   expect: (.*)")
_FIELD = re.compile(r'(\w+)=("[^"]*"|\[.*?\]|\S+)')


class Entry(NamedTuple):
    name: str
    replacements: tuple
    outcome: str
    folder: str

    def __str__(self):
        return " ".join([self.name, *(new for _, new in self.replacements)])

    @property
    def model(self):
        return rule(self.name, *self.replacements)

    @property
    def refusal(self):
        return (
            json.loads(self.outcome.removeprefix("refused"))
            if self.outcome.startswith("refused")
            else None
        )

    @property
    def options(self):
        return {"layers": True} if self.folder == "layers" else {}

    @property
    def kinds(self):
        """Of the rewrites in the report."""
        return set(json.loads(re.search(r"\[.*?\]", self.outcome)[0]))

    @property
    def counts(self):
        return {name: number for name, number in self._settings.items() if name[0].isupper()}

    @property
    def _settings(self):
        return {name: json.loads(text) for name, text in _FIELD.findall(self.outcome)}

    @property
    def tolerance(self):
        return self._settings.get("tolerance", 1e-4)

    @property
    def fields(self):
        return {"blocks": 1} | {k: v for k, v in self._settings.items() if k != "tolerance"}


def _entries():
    for path in sorted(ROOT.glob("rules/*/*.onnxtxt")):
        text = path.read_text()
        outcome = re.search("^# expect: (.*)", text, re.MULTILINE)[1]
        yield Entry(path.stem, (), outcome, path.parent.name)
        near_misses = _NEAR_MISS.findall(text)
        assert 0 < len(near_misses) == text.count("# near miss"), path.name
        for old, new, outcome in near_misses:
            yield Entry(path.stem, ((old, new),), outcome, path.parent.name)


ENTRIES = list(_entries())
FUSED = [entry for entry in ENTRIES if entry.outcome.startswith("fused")]
REFUSED = [entry for entry in ENTRIES if entry.refusal is not None]
UNCHANGED = [entry for entry in ENTRIES if entry.outcome == "unchanged"]
REWRITTEN = [entry for entry in ENTRIES if entry.outcome.startswith("rewritten")]
assert len(ENTRIES) == sum(map(len, (FUSED, REFUSED, UNCHANGED, REWRITTEN))), "unknown outcome"
FORMS = [entry for entry in FUSED if not entry.replacements]
SIZES = [
    {"B": 2, "S": 7, "T": 9, "P": 0, "M": 1, "N": 7},
    {"B": 3, "S": 3, "T": 3, "P": 5, "M": 3, "N": 1},
    {"B": 1, "S": 1, "T": 6, "P": 11, "M": 2, "N": 4},
]


def feeds_for(model):
    masks = [(style, None) for style in MASK_STYLES] + [("holes", -np.inf)]
    return [
        feed_for(model, sizes, *mask, seed=seed)
        for sizes in SIZES
        for seed, mask in enumerate(masks)
    ]
