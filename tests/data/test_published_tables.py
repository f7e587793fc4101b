"""Label tables and folders, laid out as public sets are."""

import hashlib
from pathlib import Path

import openpyxl
import pytest
from support import cli, write_image

from fl_lightning import Client, FederatedData, FederatedTrainer, InputError
from fl_lightning._base.configurable import parameters_of
from fl_lightning._base.formats import FIRST_REVISION
from fl_lightning.data import IID, ImageFolder, ImageTable, first_release
from fl_lightning.data.hints.groups import group_name_hints
from fl_lightning.data.problems import in_brief
from fl_lightning.data.splitting import Splitting, lay_out
from fl_lightning.experiment.describing import describe_run
from fl_lightning.experiment.identity import Experiment, settings_hash
from fl_lightning.experiment.settings import experiment_settings


def touch(*names):
    """Listing a source opens no image."""
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def write(path, *lines):
    touch(path)
    Path(path).write_text("\n".join(lines), encoding="utf-8")
    return path


def listed(names, **columns):
    """A table of those files, with labels 0 and 1 in turn. Each column's cells repeat."""
    touch(*names)
    columns = {"image": names, "label": [0, 1]} | columns
    cells = ([str(one[at % len(one)]) for one in columns.values()] for at in range(len(names)))
    return write("t.csv", ",".join(columns), *map(",".join, cells))


def files(catalog):
    return [file.relative_to(Path.cwd()).as_posix() for file in catalog.images]


def labels(catalog):
    return [catalog.classes[label] for label in catalog.labels]


def said(catalog):
    return "\n".join(catalog.notes)


def hashed(number):
    return hashlib.sha256(bytes([number])).hexdigest()[:16]


SIX = [f"{number}.png" for number in range(6)]
TRAIN, TEST = "Images/a. Training Set", "Images/b. Testing Set"


@pytest.fixture
def idrid():
    touch(*(f"{folder}/IDRiD_00{number}.jpg" for folder in (TRAIN, TEST) for number in (1, 2)))
    header = "Image name,Retinopathy grade,Risk of macular edema ,,,"
    return {
        "path": write("a. Training Labels.csv", header, "IDRiD_001,0,low,,,", "IDRiD_002,1,low,,,"),
        "test_path": write("b. Testing Labels.csv", header, "IDRiD_001,2,high", "IDRiD_002,1,HIGH"),
        "image_column": "Image name",
        "label_column": "Retinopathy grade",
    }


@pytest.mark.parametrize("roots", [{"root": TRAIN, "test_root": TEST}, {"root": "Images"}, {}])
def test_two_tables_whose_images_have_the_same_names(idrid, roots):
    catalog = ImageTable(**idrid, **roots).read()
    assert files(catalog) == [f"{at}/IDRiD_00{n}.jpg" for at in (TRAIN, TEST) for n in (1, 2)]
    assert (catalog.splits, labels(catalog)) == (["train"] * 2 + ["test"] * 2, list("0121"))
    assert (catalog.problems, catalog.places[2]) == ([], "b. Testing Labels.csv row 2")
    assert ("its split's folder" in said(catalog)) == ("test_root" not in roots)


def test_cells_go_by_the_catalogs_names_and_need_no_images(idrid):
    names = ImageTable(**idrid).read().names
    source = ImageTable(**idrid, root="gone")
    cells = source._cells(["risk_of_macular_edema"])["risk_of_macular_edema"]
    assert [cells[name] for name in names] == ["low", "low", "high", "high"]
    assert names[2:] == ["IDRiD_001", "IDRiD_002"]
    with pytest.raises(InputError, match=r"no column 'sex'.*Image name, Retinopathy grade, Risk"):
        source._cells(["sex"])


@pytest.mark.parametrize(
    ("test_root", "message"), [(None, "2 of the 2 images"), ("empty", "no usable images")]
)
def test_a_test_table_is_never_read_from_the_wrong_folder(idrid, test_root, message):
    Path("empty").mkdir()
    with pytest.raises(InputError, match=rf"{message}.*data\.source\.test_root"):
        ImageTable(**idrid, root=TRAIN, test_root=test_root).read()


def test_an_image_in_both_tables_stays_a_test_image_and_a_patient_in_both_is_a_leak():
    listed(SIX[:4], patient="abcd", site="x")
    touch(*SIX)
    write("new.csv", "label,image,patient", "1,3.png,d", "0,4.png,a", "1,5.png,f")
    assert "group_column" in said(ImageTable("t.csv", test_path="new.csv").read())
    source = ImageTable("t.csv", None, group_column="patient", client_column="site")
    source.test_path = "new.csv"
    catalog = source.read()
    assert catalog.problems == ["t.csv row 5: '3.png' is also in new.csv row 2"]
    assert catalog.sites == ["x"] * 3 + [""] * 3
    assert "'a' is in two splits" in lay_out(catalog, IID(1), Splitting(), 0).problems[0]


def test_three_lists_without_headers():
    for split, grades in (("train", "0125"), ("valid", "15"), ("test", "20")):
        touch(*(f"ddr/{split}/007-{split}{grade}.jpg" for grade in grades))
        write(f"ddr/{split}.txt", *(f"007-{split}{grade}.jpg {grade}" for grade in grades))
    with pytest.raises(InputError, match=r"without a header, set data\.source\.columns"):
        ImageTable("ddr/train.txt").read()
    settings = {"columns": ["image", "label"], "ignore_labels": [5]}
    alone = said(ImageTable("ddr/train.txt", **settings).read())
    assert all(word in alone for word in ("valid.txt", "val_path", "test.txt", "test_path"))
    others = {"val_path": "ddr/valid.txt", "test_path": "ddr/test.txt"}
    catalog = ImageTable("ddr/train.txt", **settings, **others).read()
    assert catalog.splits == ["train"] * 3 + ["val"] + ["test"] * 2
    assert (catalog.classes, labels(catalog)) == (list("012"), list("012120"))
    assert catalog.notes == ["Images left out by data.source.ignore_labels: 2 with the label '5'"]


@pytest.mark.parametrize(
    "text",
    [
        "a b.png 0 x\nc.png 1 y",
        '  "a b.png"\t 0  x \r\n\r\nc.png\t1 y\r\n',
        "a b.png,0,x\nc.png,1,y",
        "sep=;\r\na b.png;0;x\r\nc.png;1;y",
        "a b.png\t0\tx\nc.png\t1\ty",
        "Image;Label;Site\na b.png;0;x\nc.png;1;y",
    ],
)
def test_named_columns_under_any_separator(text):
    touch("a b.png", "c.png")
    source = ImageTable(write("t", text), client_column="site", columns=["image", "label", "site"])
    catalog = source.read()
    assert (files(catalog), catalog.sites) == (["a b.png", "c.png"], ["x", "y"])
    assert not catalog.problems


def test_spaces_also_separate_under_a_header():
    touch(*SIX)
    assert ImageTable(write("t", "image label", "0.png 0", "1.png  1")).read().names == SIX[:2]
    with pytest.raises(InputError, match="no column 'image'; its header seems to be: image id, l"):
        ImageTable(write("t", "image id\tlabel", "0.png\t0")).read()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"columns": ["image", "label"]}, "has 3 columns, but data.source.columns names 2"),
        ({"columns": ["image", "label", "a", "b"]}, "has 3 columns, but .* names 4"),
        ({"columns": ["file", "label", "a"]}, "columns has no 'image', only file, label, a"),
        ({"test_root": "."}, "test_root needs test_path"),
        ({"test_path": "t.csv"}, "must be different tables"),
        ({"val_path": "gone.csv"}, "val_path is not a file"),
        ({"label_columns": ["a", "b"], "label_column": "c"}, "not both"),
        ({"group_pattern": "(a"}, "is no regular expression"),
        ({"group_pattern": "patient"}, "fits no name, such as '0.png'"),
        ({"ignore_labels": [7]}, "names '7', but the labels are 0, 1"),
        ({"ignore_labels": [1], "classes": [0, 1]}, "'1' is in data.source.classes and in"),
        ({"test_values": [1]}, "no column 'split'"),
        ({"test_values": [9], "split_column": "fold"}, "names 9, but .* holds 1, 2"),
    ],
)
def test_settings_that_cannot_take_effect_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        ImageTable(listed(SIX, fold=[1, 2]), **settings).read()


def test_one_hot_labels_with_an_empty_column():
    touch(*SIX)
    rows = ["1.0,0.0,0.0,0.0", "0.0,1.0,0.0,0.0", "0,,1,0", "0,0,0,0", "1,1,0,0", "0.5,0.5,0,0"]
    write("t.csv", "image,MEL,NV,BCC,UNK", *(f"{at},{row}" for at, row in enumerate(rows)))
    with pytest.raises(InputError, match=r"data\.source\.label_columns"):
        ImageTable("t.csv").read()
    catalog = ImageTable("t.csv", label_columns=["MEL", "NV", "BCC", "UNK"]).read()
    assert catalog.classes == labels(catalog) == ["MEL", "NV", "BCC"]
    assert catalog.problems == [
        "row 5: none of data.source.label_columns is 1",
        "row 6: several of data.source.label_columns are 1: MEL, NV",
        "row 7: MEL is '0.5', not 0 or 1",
    ]
    assert "No image has UNK" in said(catalog)
    assert "if they have no order" in said(catalog)
    fewer = ImageTable("t.csv", label_columns=["MEL", "NV", "BCC"], ignore_labels=["nv", ""]).read()
    assert (fewer.classes, len(fewer.problems)) == (["MEL", "BCC"], 2)


def test_a_one_hot_workbook_with_a_further_flag():
    touch("0.jpg", "1.jpg", "2.jpg")
    book = openpyxl.Workbook()
    book.active.append(["image_name", "NC", "G3", "G4", "G5", "G4C"])
    for row in (["0.jpg", 1, 0, 0, 0, 0], ["1.jpg", 0, 0, 1, 0, 1], ["2.jpg", 0, 0, 0, 1, 0]):
        book.active.append(row)
    book.save("t.xlsx")
    grades = ["NC", "G3", "G4", "G5"]
    catalog = ImageTable("t.xlsx", image_column="image_name", label_columns=grades).read()
    assert (catalog.classes, catalog.labels.tolist(), catalog.problems) == (grades, [0, 2, 3], [])


LAYOUTS = {
    "eyes": lambda p, n: f"{p}_{('left', 'right')[n]}.jpeg",
    "eyes by grade": lambda p, n: f"{n}/{p}_{('left', 'right')[n]}.jpeg",
    "side first": lambda p, n: f"{('OD', 'OS')[n]}_{p}.jpeg",
    "knees": lambda p, n: f"90011{p:02}{'LR'[n]}.png",
    "studies": lambda p, n: f"train/patient{p:05}/study{n}/view1_frontal.jpg",
    "folders": lambda p, n: f"scans/{p + 500}/{n}.png",
    "visits": lambda p, n: f"{p:08}_{n:03}.png",
    "hashes": lambda p, n: f"2058{p}{n}_{hashed(p)}_MG_{'LR'[n]}_CC_ANON.png",
    "class first": lambda p, n: f"{('CNV', 'DME')[p % 2]}-10720{p:02}-{n}.jpeg",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_suggested_pattern_keeps_patients_together(layout):
    table = listed([LAYOUTS[layout](patient, n) for patient in range(12) for n in range(2)])
    (hint,) = ImageTable(table).read().notes
    pattern = hint.partition("group_pattern='")[2].partition("'")[0]
    catalog = ImageTable(table, group_pattern=pattern).read()
    assert (catalog.groups[::2], len(set(catalog.groups))) == (catalog.groups[1::2], 12)
    assert "finds 12 groups" in said(catalog)


@pytest.mark.parametrize(
    "name",
    [
        lambda n: f"{hashed(n)}.png",
        lambda n: f"ISIC_{n:07}.jpg",
        lambda n: f"007-{n:04}-000.jpg",
        lambda n: f"{n % 5}/{n // 5}.png",
        lambda n: f"{n % 5}/case_{n // 5}.png",
        lambda n: f"{n % 5}_{n // 5}.png",
        lambda n: f"site{n % 3}/img_{n // 3}.png",
        lambda n: f"200510{n % 20 + 10}_{n}_0100_PP.png",
        lambda n: f"{n}_{('left', 'right')[n % 2]}.png",
        lambda n: f"knee_{('left', 'right')[n % 2]}_{n}.png",
        lambda n: f"site{n % 2}_{('left', 'right')[n % 3 % 2]}_{n}.png",
    ],
)
@pytest.mark.parametrize("count", [20, 200])
def test_ordinary_names_raise_no_suspicion(name, count):
    assert group_name_hints([*map(name, range(count))], [n % 5 for n in range(count)]) == []


def test_one_pair_of_eyes_among_many_is_noticed():
    names = [f"{number}_left.png" for number in range(100)]
    assert "'7_left.png' and '7_right.png'" in group_name_hints([*names, "7_right.png"], [])[0]


def test_an_ordinary_table_gets_no_notes():
    columns = {"fold": range(5), "patient": range(6), "test result": "+-", "sex": "FM"}
    write("test.csv", "image", "0.png")
    assert ImageTable(listed(SIX, **columns, remark=["stress test", ""])).read().notes == []


@pytest.mark.parametrize("column", ["Patient ID", "lesion_id", "subjectID", "StudyInstanceUID"])
def test_a_column_of_repeated_ids_is_noticed(column):
    table = listed(SIX, **{column: "aabbcd"})
    assert f"{column!r}. Unless data.source.group_column" in said(ImageTable(table).read())
    assert ImageTable(table, group_column="").read().notes == []


def test_a_pattern_searches_names_before_folders_or_else_the_group_column():
    table = listed(["0/17_left.png", "1/17_right.png", "0/18_left.png", "1/odd.png"], id=["a1-x"])
    for source in (ImageTable(table), ImageFolder(".")):
        source.group_pattern = "^([^_]+)_"
        catalog = source.read()
        assert sorted(catalog.groups) == ["17", "17", "18"]
        assert "group_pattern finds no group" in catalog.problems[0]
    assert ImageTable(table, group_column="id", group_pattern="(.*)-").read().groups == ["a1"] * 4


def test_folders_with_worded_splits_paired_eyes_and_an_ungradable_class():
    for split, patients in (("Training Set", (1, 2)), ("Testing Set", (3,))):
        for grade, side in ((0, "left"), (1, "right"), (-1, "left_2")):
            touch(*(f"set/{split}/{grade}/{patient}_{side}.png" for patient in patients))
    hints = said(ImageFolder("set").read())
    assert "ignore_labels=[-1]" in hints
    assert "group_pattern=" in hints
    catalog = ImageFolder("set", ignore_labels=[-1]).read()
    assert (catalog.classes, catalog.splits) == (["0", "1"], ["test"] * 2 + ["train"] * 4)
    assert "official test split" in said(ImageFolder("set/Training Set").read())


def test_split_folders_within_class_folders_are_noticed_and_so_is_a_lack_of_order():
    touch(*(f"{name}/{split}/1.png" for name in "abc" for split in ("train", "test")))
    hints = said(ImageFolder(".").read())
    assert "only top folders make a split" in hints
    assert "no known order" in hints


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        (["22678622", "22678646.0"], ["d/22678622_61b1_MG_R.dcm", "d/22678646_61b1_MG_L.dcm"]),
        (["10_a_o.jpg", "110_a_o.jpg"], ["u/face.1.10_a_o.jpg", "v/face.2.110_a_o.jpg"]),
        (["a.jpeg", "x/b.jpeg"], ["a.png", "x/b.png"]),
        (["ISIC_01", "ISIC_02"], ["ISIC_01.jpg", "ISIC_02_downsampled.jpg"]),
        (["1", "12"], ["IM0001.png", "IM0012.png"]),
    ],
)
def test_a_name_that_one_file_alone_is_like(entries, names):
    table = listed(names, image=entries)
    catalog = ImageTable(table).read()
    assert files(catalog) == names
    assert f"is {names[-1]}" in said(catalog) or f"is {names[0]}" in said(catalog)


def test_no_other_file_stands_in_for_a_missing_image():
    touch("112.png", "7_a.png", "7_b.png", "3_x.png", "5.png")
    table = listed(SIX[:2])
    write(table, "image,label", "0,0", "1,1", "12,0", "7,0", "5.jpg,0", "5.png,0", "3,1")
    catalog = ImageTable(table).read()
    assert files(catalog) == [*SIX[:2], "5.png", "3_x.png"]
    assert "could be any of 7_a.png, 7_b.png" in catalog.problems[1]
    with first_release.applied_to(FIRST_REVISION):
        assert files(ImageTable(table).read()) == [*SIX[:2], "5.png"]
    touch("0_x.png")
    assert "'3_x.png' may be a mask" in ImageTable(table).read().problems[-1]


def test_a_name_from_several_columns():
    names = ["face.1.photo.jpg", "face.2.photo.jpg"]
    table = listed(names, image=["photo.jpg"], face_id=[1, 2])
    assert files(ImageTable(table, image_column="{face_id}.{image}").read()) == names


def test_paths_that_start_with_the_tables_own_folder():
    names = ["set/train/p1/a.jpg", "set/train/p2/a.jpg"]
    assert files(ImageTable(Path(listed(names)).rename("set/t.csv")).read()) == names


@pytest.mark.parametrize(
    ("column", "cells", "values"),
    [
        ("fold", ["train", "train", "test"], None),
        ("fold2", ["train_0", "train_1", "test_0"], None),
        ("image", ["train/0.png", "train/1.png", "test/2.png"], None),
        ("is_test", [0, 0, 1], [1]),
        ("cohort", ["Training", "Training", "external"], ["External"]),
    ],
)
def test_an_unused_split_is_noticed_and_can_be_followed(column, cells, values):
    table = listed(["train/0.png", "train/1.png", "test/2.png"], **{"image": "012", column: cells})
    (hint,) = ImageTable(table).read().notes
    assert f"split_column to {column!r}" in hint
    assert ("test_values" in hint) == bool(values)
    catalog = ImageTable(table, split_column=column, test_values=values).read()
    assert (catalog.splits, catalog.notes) == (["train", "train", "test"], [])
    assert ImageTable(table, split_column="").read().notes == []


def test_numbered_folds_as_splits_and_split_folders_without_a_column():
    table = listed(["train/0.png", "train/1.png", "test/2.png"], image="012", fold=[1, 2, 3])
    assert "paths say test, train" in said(ImageTable(table).read())
    source = ImageTable(table, split_column="fold", test_values=[3], val_values=[1])
    assert source.read().splits == ["val", "train", "test"]


@pytest.mark.parametrize("code", ["-1", "99", "ungradable", ""])
def test_a_label_can_be_left_out_with_its_images(code):
    table = listed(SIX[:4], label=[1, 2, 3, code])
    assert ("ignore_labels" in said(ImageTable(table).read())) == bool(code)
    Path(SIX[3]).unlink()
    catalog = ImageTable(table, ignore_labels=[code]).read()
    assert (catalog.classes, catalog.names, catalog.problems) == (list("123"), SIX[:3], [])


def test_a_symmetric_scale_is_not_taken_for_codes():
    assert ImageTable(listed(SIX, label=range(-2, 3))).read().notes == []


def test_a_table_may_hold_only_some_of_the_given_classes():
    catalog = ImageTable(listed(SIX, label=[2]), classes=["1", "2", "3"]).read()
    assert catalog.labels.tolist() == [1] * 6


def test_one_patient_id_in_all_rows_is_named():
    catalog = ImageTable(listed(SIX, patient=["removed"]), group_column="patient").read()
    with pytest.raises(InputError, match="there is one group, 'removed', for all 6 images"):
        lay_out(catalog, IID(1), Splitting(), 0)


def test_a_rare_problem_is_not_hidden_by_a_common_one():
    problems = [f"row {row}: no image 'x{hashed(row)}' under /a" for row in range(100)]
    summary = in_brief([*problems, "row 100: label is empty"])
    assert summary.endswith("; and 97 more like that; row 100: label is empty")


@pytest.mark.parametrize(
    ("saved_as", "encoding", "noted"),
    [("cp1250", None, True), ("cp1250", "cp1250", False), ("utf-8", None, False)],
)
def test_reading_as_cp1252_is_mentioned(saved_as, encoding, noted):
    table = Path(listed(SIX, site=["Łódź"]))
    table.write_bytes(table.read_text("utf-8").encode(saved_as))
    notes = said(ImageTable(table, encoding=encoding).read())
    assert ("read as cp1252. If '£ódŸ' looks wrong" in notes) == noted


def test_the_new_settings_leave_an_earlier_run_as_it_was_and_tables_may_move():
    def config(**settings):
        data = FederatedData(ImageTable("t.csv", **settings))
        return describe_run(FederatedTrainer(), Client(), data, 0)

    old, new = config(), config()
    arguments = old["data"]["source"]["init_args"]
    for name in list(parameters_of(ImageTable))[9:]:
        del arguments[name]
    assert settings_hash(old) == settings_hash(new)
    assert experiment_settings(old) == experiment_settings(new)
    here, there = (Experiment(config(test_path=at, test_root=at), "", {}) for at in "ab")
    assert here.differences(there) == []


def test_partition_reads_the_options_and_summarises_problems(capsys, without_figures):
    lines = [f"{write_image(f'{n // 2}_{n % 2}.png')} {n % 3 - 1}" for n in range(24)]
    write("a.txt", *lines[:18], *(f"gone{number}.png 0" for number in range(500)))
    write("b.txt", *lines[18:])
    options = ["path=a.txt", "test_path=b.txt", "columns=[image,label]", "ignore_labels=[-1]"]
    options += [r"group_pattern=[0-9]+"]
    source = ["--data.source=ImageTable", *(f"--data.source.{option}" for option in options)]
    with pytest.raises(InputError, match="500 problems"):
        cli("partition", *source, "--data.partition=IID", "--trainer.run_dir=run")
    output = " ".join(capsys.readouterr().out.split())
    assert "finds 12 groups" in output
    assert (output.count("no image"), "497 more like that" in output) == (3, True)
    assert len(Path("run/problems.txt").read_text().splitlines()) == 500


def test_problems_that_leave_no_image_are_still_written_down():
    Path("t.csv").write_text("image,label\n" + "".join(f"{n}.png,{n % 2}\n" for n in range(50)))
    with pytest.raises(InputError, match="47 more like that"):
        FederatedTrainer(run_dir="run").partition(FederatedData(ImageTable("t.csv")))
    assert len(Path("run/problems.txt").read_text().splitlines()) == 50


@pytest.mark.parametrize(
    ("column", "cells", "setting"),
    [
        ("partition", "012", "split_column"),
        ("usage", ["TR", "VA", "TE"], "split_column"),
        ("cohort", ["derivation", "validation"], "split_column"),
        ("strat_fold", range(1, 11), "split_column"),
        ("eid", range(10), "group_column"),
        ("患者ID", range(10), "group_column"),
        ("cohort", ["Oslo", "Rome"], None),
        ("site_id", range(4), None),
    ],
)
def test_a_column_is_noticed_by_its_name_and_its_values(column, cells, setting):
    notes = said(ImageTable(listed([f"{n}.png" for n in range(20)], **{column: cells})).read())
    assert f"data.source.{setting}" in notes if setting else not notes


def test_an_official_test_set_in_a_table_of_solutions_or_in_another_sheet_is_noticed():
    write("solution.csv", "image,label", "9.png,1")
    assert "solution.csv looks like the official test" in said(ImageTable(listed(SIX)).read())
    book = openpyxl.Workbook()
    for name in ("train", "test"):
        sheet = book.create_sheet(name)
        for row in (["image", "label"], [SIX[0], 0], [SIX[1], 1]):
            sheet.append(row)
    book.save("t.xlsx")
    assert "The sheet 'test' looks like" in said(ImageTable("t.xlsx", sheet="train").read())


def test_a_patient_late_in_a_long_name_is_noticed():
    names = [f"SOB_B_A-14-{22549 + n // 6}AB-40-{n % 6:03}.png" for n in range(60)]
    assert "group_pattern" in group_name_hints(names, [])[0]


def test_which_of_two_words_is_the_positive_class_is_said():
    table = listed(SIX, label=["normal", "disease"])
    assert "'normal' sorts last" in said(ImageTable(table).read())
    assert ImageTable(table, ["normal", "disease"]).read().notes == []
