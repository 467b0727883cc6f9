import pytest
from openpyxl import Workbook

from runtime.common.errors import UserError
from tests.train.support import write_sample
from train.data.datasets import open_dataset

EXPECTED_COUNTS = {"a 1.jpg": 7, "b.jpg": 0, "café.jpg": 1200}


@pytest.fixture
def image_directory(tmp_path):
    for name in EXPECTED_COUNTS:
        (tmp_path / name).touch()
    return tmp_path


def load_counts(directory):
    return {sample.image_path.name: sample.count for sample in open_dataset(directory).load_samples("all")}


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ("file,count\na 1.jpg,7\nb.jpg,0\ncafé.jpg,1200\n", "utf-8"),
        ("a 1.jpg,7\rb.jpg,0\rcafe\u0301.jpg,1200", "utf-8"),
        ("sep=;\r\nDatei;Anzahl\r\nA 1.JPG;7,0\r\n;\r\nb.jpg;0\r\nCAFÉ.jpg;1 200\r\n", "utf-8-sig"),
        ("Image\tPeople\r\na 1\t7\r\nb\t0\r\ncafé\t1200\r\n", "utf-8"),
        ("file|count\na 1.jpg|7.000e+00\nb.jpg|0\ncafé.jpg|1.2E+03\n", "utf-8"),
        ("Count of hall 3,,\n\n#,Head count,File\n1,7,a 1.jpg\n2,0,b.jpg\n3,1200,café.jpg\n,1207,Total\n", "utf-8"),
        ('file, count, note\n"C:\\frames\\a 1.jpg", 7, "dark, wet"\n./b.jpg , 0\ncafé.jpg,1200.0\n,1207\n', "utf-8"),
    ],
)
def test_delimited_text_variants_are_parsed(image_directory, content, encoding):
    (image_directory / "Counts.CSV").write_bytes(content.encode(encoding))
    (image_directory / "history.csv").write_text("time,count\n09:00,4\n")
    (image_directory / "readme.txt").write_text("The gate is shut in b.jpg and open later.\n")
    assert load_counts(image_directory) == EXPECTED_COUNTS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_encoding_is_rejected_only_if_it_corrupts_a_file_name(image_directory, encoding):
    (image_directory / "counts.csv").write_bytes("Bild;Zählung\nb.jpg;3\n".encode("cp1252"))
    assert load_counts(image_directory) == {"b.jpg": 3}
    (image_directory / "counts.csv").write_bytes("b.jpg;3\ncafé.jpg;4\n".encode(encoding))
    with pytest.raises(UserError, match="save it as CSV UTF-8"):
        load_counts(image_directory)


def test_workbook_with_title_and_second_sheet_is_parsed(image_directory):
    workbook = Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("counts")
    for row in (["Hall 3"], [], [None, "File", "Count"], *([None, *pair] for pair in EXPECTED_COUNTS.items())):
        sheet.append(row)
    workbook.save(image_directory / "counts.xlsx")
    (image_directory / "~$counts.xlsx").write_text("Excel's lock file")
    assert load_counts(image_directory) == EXPECTED_COUNTS


def test_numeric_image_names_require_a_header(tmp_path):
    for name in ("1.jpg", "2.jpg"):
        (tmp_path / name).touch()
    (tmp_path / "counts.csv").write_text("count,frame\n2,1\n1,2\n")
    assert load_counts(tmp_path) == {"1.jpg": 2, "2.jpg": 1}
    (tmp_path / "counts.csv").write_text("2,1\n1,2\n")
    with pytest.raises(UserError, match="could contain the file names"):
        load_counts(tmp_path)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("b.jpg,\na 1.jpg,3", "row 1: the count is empty"),
        ("file,count\nb.jpg,-1", "row 2: '-1' is not a count"),
        ("file,count\nb.jpg,about 5", "'about 5' is not a count"),
        ("file;count\nb.jpg;1.200", "thousands or a decimal"),
        ("file,count\nb.jpg,1,200", "without commas"),
        ("b.jpg,1\nc.jpg,2", r"row 2: there is no image 'c\.jpg'"),
        ("b,1\nc,2", "row 2: there is no image 'c'"),
        ("b.jpg,1\nb.jpg,2", "also labelled with 1"),
        ("file,men,women\nb.jpg,1,2", "2 columns could contain the counts"),
        ("file\nb.jpg", "no column of counts"),
    ],
)
def test_invalid_or_ambiguous_rows_are_rejected(image_directory, content, expected_message):
    (image_directory / "counts.csv").write_text(content)
    with pytest.raises(UserError, match=expected_message):
        load_counts(image_directory)


def test_images_without_a_row_are_skipped_with_warning(image_directory, caplog):
    (image_directory / "counts.csv").write_text("b.jpg,4")
    assert load_counts(image_directory) == {"b.jpg": 4}
    assert "Skipping 2 images" in caplog.text


def test_conflicting_point_and_count_labels_are_rejected(tmp_path):
    write_sample(tmp_path / "a.png", [(1, 2)])
    (tmp_path / "counts.csv").write_text("a.png,1")
    assert open_dataset(tmp_path).load_samples("all")[0].heads.tolist() == [[1, 2, 0]]
    (tmp_path / "counts.csv").write_text("a.png,2")
    with pytest.raises(UserError, match="also labelled with 1"):
        load_counts(tmp_path)
