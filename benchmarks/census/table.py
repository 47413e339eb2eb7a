"""Read models.txt, the architectures of the census."""

import re
from pathlib import Path
from typing import NamedTuple


class Dimension(NamedTuple):
    name: str
    traced: int  # Its size during the export.
    real: int  # Its size when bytes are counted.


DIMENSIONS = {
    "B": Dimension("batch", 2, 8),
    "S": Dimension("length", 9, 512),
    "T": Dimension("decoder_length", 7, 128),
    "A": Dimension("samples", 8000, 160000),
    "F": Dimension("frames", 200, 3000),
    "H": Dimension("height", 128, 512),
    "W": Dimension("width", 128, 512),
    "L": Dimension("latent_side", 16, 64),
}
# A decoder's bytes are counted for a prompt.
REAL_SIZES = {each.name: each.real for each in DIMENSIONS.values()}
REAL_SIZES |= {"past": 0, "total": REAL_SIZES["length"]}


class Architecture(NamedTuple):
    name: str
    class_name: str
    exporter: str
    inputs: str
    settings: dict
    is_held_out: bool

    def shapes(self):
        """Return the shape of each input, as numbers and `Dimension`s."""
        spelled = re.sub(r"\btext\b", "input_ids[B,S] attention_mask[B,S]", self.inputs)
        return {
            name: [DIMENSIONS.get(size) or int(size) for size in shape.split(",")]
            for name, shape in re.findall(r"(\w+)\[(.*?)\]", spelled)
        }


def architectures():
    lines = Path(__file__).with_name("models.txt").read_text().splitlines()
    rows = [line.split(" | ") for line in lines if line and not line.startswith("#")]
    return [
        Architecture(*row[:4], eval(f"dict({''.join(row[4:])})"), is_held_out=index % 3 == 2)
        for index, row in enumerate(rows)
    ]
