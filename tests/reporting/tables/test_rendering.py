from convformer.reporting.tables.rendering import format_pipe_table
from convformer.reporting.tables.table import Number, Table


def test_pipe_table_aligns_columns_without_parsing_text_as_numbers():
    rows = [{"Run": "007", "Dice": Number(90)}, {"Run": "1e3", "Dice": None}]
    assert format_pipe_table(Table("Title", "", rows)).splitlines() == [
        "| Run   |   Dice |",
        "|:------|-------:|",
        "| 007   |  90.00 |",
        "| 1e3   |        |",
    ]
