"""Makes tickets out of the queries of banking77."""

import csv
import random

from stepline import SteplineError


def from_csv(path, count, seed):
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = [row for row in csv.DictReader(file) if row.get("text") and row.get("category")]
    except (UnicodeDecodeError, csv.Error) as error:
        raise SteplineError(f"{path} is not CSV in UTF-8: {error}") from None
    if len(rows) < count:
        raise SteplineError(
            f"{path} has {len(rows)} rows with the columns text and category; {count} are needed."
        )
    return [
        {
            "message_id": f"<m{number}@example.org>",
            "ticket": f"T-{number}",
            "customer": f"c-{number}",
            "subject": row["category"].replace("_", " "),
            "text": row["text"].strip(),
        }
        for number, row in enumerate(random.Random(seed).sample(rows, count), 1)
    ]
