"""Real runs to report on, and the means to read a page."""

import json
import re
from contextlib import suppress
from html import unescape
from pathlib import Path

from lightning_llmft import UnrecoverableFault
from lightning_llmft.cli.main import main
from tests.support import fit

LOG = "llmft-events.jsonl"


def train(folder, callbacks, steps, **options):
    with suppress(UnrecoverableFault):
        return fit(callbacks, steps=steps, default_root_dir=folder, **{"logger": False} | options)


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def save(path, rows):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def as_real(source, target):
    """The logs that the same faults would have left had they been the hardware's."""
    for log in Path(source).glob("llmft-*s.jsonl"):
        rows = [row for row in records(log) if row.get("event") not in ("flip", "never_struck")]
        save(Path(target, log.name), [row | {"drill": False} if "drill" in row else row for row in rows])
    return Path(target)


class Page:
    def __init__(self, run, out="page.html"):
        assert main(["report", str(run), "--out", str(out)]) == 0
        self.path, self.html = Path(out), Path(out).read_text("utf-8")

    def source(self, name):
        return re.search(rf'(?s)<(section|ul|p) id="{name}".*?</\1>', self.html)[0]

    def __getitem__(self, name):
        """The text of the part with this id."""
        return " ".join(unescape(re.sub(r"<[^>]*>", " ", self.source(name))).split())

    def headline(self, name):
        return unescape(re.search(r'class="headline[^>]*>(.*?)<', self.source(name))[1])

    @property
    def answers(self):
        return self.headline("trust"), self.headline("hardware")

    @property
    def letters(self):
        return [unescape(text) for text in re.findall(r"(?s)<pre>(.*?)</pre>", self.html)]
