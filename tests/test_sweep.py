from headrace.benchmarks import sweep


def test_the_chosen_rows_come_as_tables_of_figures(tmp_path, capsys):
    pattern = "images 32×32 CIFAR|videos 40×40 foreign|dense 500×375 people, files"
    sweep.main([pattern, "--seconds", "0.01", "--inputs", str(tmp_path)])
    _, *tables = capsys.readouterr().out.strip().split("\n\n")
    assert len(tables) == 3
    for table in tables:
        headings, _, row = (line.strip("| ").split(" | ") for line in table.splitlines())
        figures = dict(zip(headings, row, strict=True))
        assert all(float(figures[mode].replace(",", "")) > 0 for mode in ("train", "eval"))
