"""Product selection from piece attributes, and parsing of sidecar files and piece messages."""

import json

import pytest

import millscan
from millscan.config.products import ERROR_ATTRIBUTE_KEY
from millscan.ingest.attributes import parse_piece_message, read_sidecar_attributes
from tests.helpers import draw_pit, draw_surface, read_rows, run_inline, save_as_frames, write_yaml

LENIENT_GRADING = {"unknown": "pass"}
STRICT_GRADING = {"rules": [{"name": "any mark", "verdict": "reject"}]}


def draw_plate(seed=0, width=512):
    image = draw_surface(768, 512, side_px=40, end_px=60, seed=seed)
    image[:, width - 40 :] = image[:, :1]
    return draw_pit(image, 200, 300)


def write_mill_site(directory, line, **settings):
    line = {"pieces": {"by": "folder"}, "cameras": {"top": {"source": "in", "mm_per_px": 1}}} | line
    write_yaml(directory / "plain.yaml", {"method": "adaptive"})
    return write_yaml(
        directory / "site.yaml", {"recipe": "plain.yaml", "lines": {"mill": line}, **settings}
    )


def read_verdicts(output_directory):
    return {
        row["piece"]: (row["product"], row["verdict"], row["rule"])
        for row in read_rows(output_directory, "pieces")
    }


def test_piece_name_selects_product_and_unknown_product_is_held(tmp_path):
    for seed, name in enumerate(("1_3104", "2_5182", "3_9999", "4")):
        save_as_frames(draw_plate(seed), tmp_path / "in" / name)
    write_yaml(tmp_path / "fine.yaml", {"shrink": 1, "grading": STRICT_GRADING})
    products = {
        "can": {"when": {"Alloy": ["31*"]}, "grading": LENIENT_GRADING},
        "lid": {"when": {"alloy": "5182"}, "recipe": "fine.yaml"},
    }
    site = write_mill_site(
        tmp_path, {"attributes": {"pattern": r"_(?P<alloy>\d+)"}}, products=products
    )
    run_inline(site, output_directory := tmp_path / "out")
    assert read_verdicts(output_directory) == {
        "1_3104": ("can", "pass", None),
        "2_5182": ("lid", "reject", "any mark"),
        "3_9999": (None, "hold", "unknown product: alloy is 9999"),
        "4": (None, "hold", "unknown product: no alloy"),
    }
    assert json.loads(read_rows(output_directory, "pieces")[1]["attributes"]) == {"alloy": "5182"}
    for piece in read_rows(output_directory, "pieces"):
        piece_rows = [
            row
            for name in ("frames", "defects")
            for row in read_rows(output_directory, name)
            if row["piece"] == piece["piece"]
        ]
        assert {row["recipe_hash"] for row in piece_rows} == {piece["recipe_hash"]}
        stored_recipe = millscan.load_recipe(
            output_directory / "settings" / "recipes" / f"{piece['recipe_hash']}.yaml"
        )
        assert stored_recipe.shrink == (1 if piece["product"] == "lid" else 2)

    write_yaml(tmp_path / "rules.yaml", {"grading": LENIENT_GRADING})
    assert millscan.regrade(output_directory, tmp_path / "again", tmp_path / "rules.yaml") == {
        "pass": 2,
        "hold": 2,
    }


def test_sidecar_file_sets_expected_width_and_invalid_width_holds_piece(tmp_path):
    widths = {"a": "430", "b": "430 mm", "c": "1,250", "d": None}
    for seed, (name, width) in enumerate(widths.items()):
        save_as_frames(draw_plate(seed, 400 if name == "b" else 512), tmp_path / "in" / name)
        if width:
            (tmp_path / "in" / name / f"{name}.json").write_text(json.dumps({"Width": width}))
    line = {"attributes": {"file": "{piece}.json", "width_from": "width"}}
    run_inline(
        write_mill_site(tmp_path, line),
        tmp_path / "out",
        recipe=write_yaml(tmp_path / "r.yaml", {"grading": LENIENT_GRADING}),
    )
    assert [verdict[1:] for verdict in read_verdicts(tmp_path / "out").values()] == [
        ("pass", None),
        ("incomplete", "gap in coverage"),
        ("hold", "unknown size: width is 1,250, which is no plain number"),
        ("hold", "unknown size: no width"),
    ]


def test_each_line_and_camera_is_graded_by_its_own_recipe(tmp_path):
    save_as_frames(draw_plate(), tmp_path / "marked" / "a")
    save_as_frames(draw_surface(768, 512, side_px=40, end_px=60), tmp_path / "clean" / "a")
    write_yaml(tmp_path / "strict.yaml", {"grading": STRICT_GRADING})
    write_yaml(tmp_path / "lenient.yaml", {"grading": LENIENT_GRADING})

    def create_line(top_source, bottom_source):
        cameras = {
            "top": {"source": top_source},
            "bottom": {"source": bottom_source, "face": "bottom", "recipe": "lenient.yaml"},
        }
        return {"recipe": "strict.yaml", "pieces": {"by": "folder"}, "cameras": cameras}

    lines = {
        "one": create_line("marked", "clean"),
        "two": create_line("clean", "marked"),
        "three": {"cameras": {"top": {"source": "marked/a/2.bmp"}}},
    }
    site = write_yaml(tmp_path / "site.yaml", {"lines": lines})
    run_inline(site, tmp_path / "out")
    verdicts_by_line = {
        row["line"]: row["verdict"] for row in read_rows(tmp_path / "out", "pieces")
    }
    assert verdicts_by_line == {"one": "reject", "two": "pass", "three": "hold"}
    assert run_inline(site, tmp_path / "all", recipe=tmp_path / "strict.yaml").tally.pieces == {
        "reject": 3
    }


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("p.json", '\ufeff{"Alloy": 3104, "order": "007", "note": null}'),
        ("p.yaml", "ALLOY: 3104\r\norder: 007\r\n"),
        ("p.txt", "Coil report\n# note: none\nAlloy = 3104\n\norder: 007\n"),
        ("p.ini", '[coil: 1]\nalloy = "3104" ; can\n[order]\norder = 007 # rush\nALLOY=3104;\n'),
        ("p.txt", "// report\n'alloy' = '3104'\norder: “007”\n"),
        ("p.ini", "[coil]\nalloy=3104\norder=007\n"),
        ("p.csv", "\ufeffAlloy;Order\r\n3104;007\r\n;\r\n"),
        ("p.csv", 'Coil report,\n"alloy", "order"\n\n3104, 007\n'),
        ("p.csv", "name\tvalue\nalloy\t3104\norder\t007\n"),
        ("p.csv", "Customer,\nAlloy,3104\nOrder,007\n"),
        ("P.CSV", "sep=;\nalloy;order;note\n3104;007;\n"),
    ],
)
def test_sidecar_formats_parse_to_same_attributes(tmp_path, file_name, content):
    (tmp_path / file_name).write_bytes(content.encode())
    assert read_sidecar_attributes([tmp_path], file_name.lower(), "") == {
        "alloy": "3104",
        "order": "007",
    }


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("p.json", '{"alloy": ', "Expecting value"),
        ("p.json", "[1]", "one JSON object"),
        ("p.json", "{}", "empty"),
        ("p.csv", "Customer,\nAlloy,AA3104\nOrder,X7", "unclear"),
        ("p.csv", 'order,alloy\n"A1,8011\n', "not closed"),
        ("p.csv", "a,b,c\n1,2,3\n4,5,6", "one row of values"),
        ("p.txt", "alloy=\udcff", "UTF-8"),
    ],
)
def test_invalid_sidecar_file_reports_cause(tmp_path, file_name, content, expected_message):
    (tmp_path / file_name).write_bytes(content.encode(errors="surrogateescape"))
    assert (
        expected_message in read_sidecar_attributes([tmp_path], file_name, "")[ERROR_ATTRIBUTE_KEY]
    )


def test_piece_message_accepts_name_or_json_object():
    assert parse_piece_message(" A-17\0\0") == ("A-17", {})
    assert parse_piece_message('{"Piece": "007", "width": 1250.0}') == ("007", {"width": "1250.0"})
    assert ERROR_ATTRIBUTE_KEY in parse_piece_message('{"piece": ')[1]


@pytest.mark.parametrize("lag_mm", [-20, 20])
def test_conflicting_sidecar_products_hold_piece(tmp_path, lag_mm):
    for camera, product in (("top", "lax"), ("low", "strict")):
        save_as_frames(draw_surface(512, 512, side_px=40, end_px=60), tmp_path / camera / "a")
        (tmp_path / camera / "a" / "order.txt").write_text(f"product = {product}")
    cameras = {
        "top": {"source": "top", "mm_per_px": 1},
        "low": {"source": "low", "mm_per_px": 1, "face": "b", "lag_mm": lag_mm},
    }
    line = {"cameras": cameras, "attributes": {"file": "order.txt"}}
    run_inline(
        write_mill_site(
            tmp_path, line, products={"lax": {}, "strict": {"grading": STRICT_GRADING}}
        ),
        tmp_path / "out",
    )
    assert read_verdicts(tmp_path / "out")["a"][2].startswith("wrong recipe")
