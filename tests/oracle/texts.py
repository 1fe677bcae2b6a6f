"""Real prose that every machine has: two different parts of Python's language reference."""

from pydoc_data.topics import topics

EVALUATION = ("execmodel", "objects", "exceptions", "types", "naming")
CALIBRATION = ("compound", "import", "calls", "comparisons")


def write_text(path, names):
    paragraphs = (" ".join(paragraph.split()) for name in names for paragraph in topics[name].split("\n\n"))
    path.write_text("\n\n".join(filter(None, paragraphs)), encoding="utf-8")
    return path
