"""Publishing reports, with their index."""

from pathlib import Path

from gpuwb.archive.publishing import publish_pages
from gpuwb.views.html.page import HEAD_BYTES, INDEX, index_text


def publish_reports(*paths: Path) -> None:
    publish_pages(paths, INDEX, HEAD_BYTES, index_text)
