"""Writes measured tables into Markdown pages."""


def replace_tables(sections, path):
    """Replace the text between `<!-- name -->` and `<!-- /name -->` for each section whose markers the page has."""
    page = path.read_text()
    for name, section in sections.items():
        before, start, rest = page.partition(f"<!-- {name} -->")
        _, end, after = rest.partition(f"<!-- /{name} -->")
        page = f"{before}{start}\n{section}\n{end}{after}" if end else page
    path.write_text(page)


def write_tables(sections, path):
    print("\n\n".join(sections.values()))
    if path:
        replace_tables(sections, path)
