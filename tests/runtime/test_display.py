from tritonkern.runtime.display import markdown, markdown_table, one_line, printable


def test_a_terminal_obeys_nothing():
    assert printable("a\x1b[2J\x9b\x07\x08\rb\udcff") == r"a\x1b[2J\x9b\x07\x08\rb\udcff"
    assert printable("é\t日本\r\n\n") == "é\t日本\r\n\n"
    assert one_line("a\r\nb\x1b\n") == r"a b\x1b"


def test_markdown_shows_marks_as_they_are():
    assert markdown("Q4_K_M _a_ <b> [c](d) `e` *f* &lt; \\|") == r"Q4_K_M \_a\_ \<b> \[c](d) \`e\` \*f\* \&lt; \\\|"


def test_a_table_keeps_its_rows_and_columns():
    table = markdown_table([{"a|": "x|\ny", "b": 0.12345}, {"a|": "1e5", "c": None}], float_format=".2g")
    rows = [[cell.strip() for cell in f" {line} ".split(" | ")[1:-1]] for line in table.splitlines()]
    assert rows == [[r"a\|", "b", "c"], [], [r"x\| y", "0.12", ""], ["1e5", "", ""]]
