from convformer.reporting.tables.latex import format_latex, format_latex_fragment
from convformer.reporting.tables.table import Number, Table


def test_long_table_repeats_header_on_each_page_and_has_one_label():
    table = Table("Title", "", [{"Run": "a_b", "Dice": Number(index)} for index in range(41)])
    document = format_latex([table])
    assert document.count("\\begin{tabular}{lr}\n\\toprule\nRun & Dice \\\\\n") == 2
    assert document.count("a\\_b & ") == 41
    assert format_latex_fragment(table, "tab:a").count("\\label") == 1


def test_best_values_are_bold_within_each_block():
    values = [("a", 1.001, 5), ("a", 1.002, 4), ("a", 0.5, 6), ("b", 0.2, 9), ("b", 0.1, 8)]
    rows = [
        {"Class": name, "Dice": Number(dice, direction=1), "HD": Number(hd, direction=-1)}
        for name, dice, hd in values
    ]
    lines = format_latex([Table("Title", "", rows, block_column="Class")]).splitlines()
    assert [line for line in lines if line[:3] in ("a &", "b &", " & ")] == [
        r"a & \textbf{1.00} & 5.00 \\",
        r" & \textbf{1.00} & \textbf{4.00} \\",
        r" & 0.50 & 6.00 \\",
        r"b & \textbf{0.20} & 9.00 \\",
        r" & 0.10 & \textbf{8.00} \\",
    ]
