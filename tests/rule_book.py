"""The files of rules/ as test cases."""

import json
import re
from typing import NamedTuple

import numpy as np

from tests.support import MASK_STYLES, ROOT, feed_for, rule

_NEAR_MISS = re.compile(r"(# near miss: .*\n(?:#   (?:becomes|and): .*\n)+)#   expect: (.*)")
_REPLACEMENT = re.compile(r"(?:near miss|and): (.*)\n#   becomes: (.*)")
_FIELD = re.compile(r'(\w+)=("[^"]*"|\[.*?\]|\S+)')
_OPTIONS = {
    "layers": {"layers": True},
    "fast": {"fast": True},
    "padding": {"skip_padding": True},
    "float16": {"float16": True},
    "cache": {"shared_cache": 16},
}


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
    def verb(self):
        return self.outcome.split()[0]

    @property
    def refusal(self):
        """The words that the reason must have, if the outcome is a refusal."""
        words = re.match(r'\w+ ("[^"]*")', self.outcome)
        return json.loads(words[1]) if words else None

    @property
    def options(self):
        return _OPTIONS.get(self.folder, {}) | self.settings.get("options", {})

    @property
    def kinds(self):
        """Of the rewrites in the report."""
        return set(json.loads(re.search(r"\[.*?\]", self.outcome)[0]))

    @property
    def counts(self):
        return {name: number for name, number in self.settings.items() if name[0].isupper()}

    @property
    def settings(self):
        return {name: json.loads(text) for name, text in _FIELD.findall(self.outcome)}

    @property
    def tolerance(self):
        return self.settings.get("tolerance", 1e-4)

    @property
    def fields(self):
        return {"blocks": 1} | {k: v for k, v in self.settings.items() if k != "tolerance"}


def _entries():
    for path in sorted(ROOT.glob("rules/*/*.onnxtxt")):
        text = path.read_text()
        outcome = re.search("^# expect: (.*)", text, re.MULTILINE)[1]
        yield Entry(path.stem, (), outcome, path.parent.name)
        near_misses = _NEAR_MISS.findall(text)
        assert 0 < len(near_misses) == text.count("# near miss"), path.name
        for changes, outcome in near_misses:
            yield Entry(path.stem, tuple(_REPLACEMENT.findall(changes)), outcome, path.parent.name)


def entries_of(folder, *verbs):
    """The entries of one folder, as a list for each of `verbs`. It may have no other outcome."""
    entries = [entry for entry in ALL_ENTRIES if entry.folder == folder]
    assert {entry.verb for entry in entries} == set(verbs), "unknown or unused outcome"
    return [[entry for entry in entries if entry.verb == verb] for verb in verbs]


ALL_ENTRIES = list(_entries())
# These keep every output as it is. The other folders have tests beside those of their pass.
ENTRIES = [entry for entry in ALL_ENTRIES if entry.folder in ("attention", "feeders", "layers")]
assert all(entry.refusal is None for entry in ENTRIES if entry.folder != "attention"), (
    "only attention is refused; a near miss of another rule is unchanged"
)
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
