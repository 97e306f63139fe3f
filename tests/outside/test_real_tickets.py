import csv

from tests.examples.test_tickets import check_a_conversation


async def test_the_tickets_example_talks_about_real_queries(stage, world, data):
    with (data / "banking77/train.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["category"] == "compromised_card"]
    await check_a_conversation(stage, world, [row["text"] for row in rows[:6]])
