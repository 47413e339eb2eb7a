"""Take the census: `python -m benchmarks.census CACHE [NAME ...]`. See docs/census.md."""

import argparse
import json
from pathlib import Path

from . import cache
from .simplifiers import SIMPLIFIERS
from .summary import summary
from .survey import survey
from .table import architectures


def _parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="the folder for exports, which are reused")
    parser.add_argument("names", nargs="*", help="models of models.txt; default: all in sight")
    parser.add_argument("--held-out", action="store_true", help="take the held-out third as well")
    parser.add_argument("--out", type=Path, help="keep the rows in this JSON file, and resume it")
    parser.add_argument("--again", action="store_true", help="replace the rows that --out has")
    parser.add_argument("--simplified", action="store_true", help="also try onnxslim and onnxsim")
    return parser


def _row(architecture, folder, simplifiers):
    path = cache.exported(architecture, folder)
    if path is None:
        return {"not_exported": cache.failure(architecture, folder)}
    return survey(path, simplifiers)


def _write(rows, path):
    """One line for each model, so that a diff shows which have changed."""
    lines = (f"{json.dumps(name)}: {json.dumps(rows[name])}" for name in sorted(rows))
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(arguments=None):
    parser = _parser()
    given = parser.parse_args(arguments)
    allowed = {e.name: e for e in architectures() if given.held_out or not e.is_held_out}
    if unknown := set(given.names) - allowed.keys():
        parser.error(f"held out, or not in models.txt: {', '.join(sorted(unknown))}")
    names = given.names or list(allowed)
    rows = json.loads(given.out.read_text()) if given.out and given.out.exists() else {}
    given.cache.mkdir(parents=True, exist_ok=True)
    for name in names:
        if given.again or name not in rows:
            print(name, flush=True)
            rows[name] = _row(allowed[name], given.cache, SIMPLIFIERS if given.simplified else ())
            if given.out:
                _write(rows, given.out)
    print(summary({name: rows[name] for name in names}))


if __name__ == "__main__":
    main()
