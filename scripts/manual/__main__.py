import sys

import click

from . import reference, site
from .markdown import ROOT, ManualError


@click.command()
@click.option("--check", is_flag=True, help="Fail if a generated file is stale, and rewrite none.")
def main(check: bool) -> None:
    """Rewrite the reference pages and the JSON Schemas, then build the site."""
    try:
        for path, text in reference.stale().items():
            if check:
                raise ManualError(f"{path.relative_to(ROOT)} is stale. Run scripts/docs.")
            path.write_text(text)
            click.echo(f"Rewrote {path.relative_to(ROOT)}.")
        built = site.build(ROOT, ROOT / "build/manual")
    except ManualError as error:
        sys.exit(str(error))
    click.echo(f"Read it with: python3 -m http.server -b 127.0.0.1 -d {built.relative_to(ROOT)}")


main()
