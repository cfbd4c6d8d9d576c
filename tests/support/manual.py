"""The manual's pages, and the samples on them."""

import re

from tests.support.servers import ROOT

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def samples(page, *languages):
    """The page's samples in these languages, in order. A relative path starts at the checkout."""
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", (ROOT / page).read_text())
    return [text for language, text in blocks if language in languages]
