import re

import numpy as np
import pytest
import torch

from menobit import MenobitError
from menobit.report.workbench.pasted.reader import MAX_WEIGHT_COUNT, read_numbers

VALUES = [0.5, -0.25, 1.75, 3.0]


@pytest.mark.parametrize(
    "text",
    [
        "0.5,-0.25,1.75,3",
        "0.5, -0.25, 1.75, 3,",
        "0.5 -.25   +1.75 3.",
        "0.5;-0.25; 1.75;3",
        "5e-1\t-2.5E-01\t1.75\t3",
        "0.5,-0.25\n1.75,3\n",
        "0.5 \u22120.25 1.75 3",
        "0,5; \u22120,25; 1,75; 3",
        "0,5 -0,25 1,75 3",
        "0,5, -0,25, 1,75, 3",
        "0,5\t-0,25\t1,75\t3",
        "0,5\r\n-0,25\r\n1,75\r\n3\r\n",
        '"0,5","-0,25","1,75",3',
        '"0.5","-0.25","1.75","3"',
        "\ufeffLayer 3\r\n\r\nweight\r\n0.5\r\n-0.25\r\n1.75\r\n3\r\n\r\n",
        "weight\n```csv\n0.5\n-0.25\n1.75\n3\n```",
        "0.5\r\r\n-0.25\r\r\n1.75\r\r\n3\r\r\n",
        "0.5 -0.25\n\n1.75 3",
        "0.5, -0.25,\n1.75, 3",
        "0.5,\n-0.25, 1.75,\n3",
        "0.5;-0.25;\n1.75;3;\n;;",
        "\t0.5\t-0.25\t\n\t1.75\t3\t",
        "Layer 3\t\n0,5\t-0,25\n1,75\t3",
        "Layer 3\n0.5 -0.25\n1.75 3",
        "sep=;\nExported 2026-01-05\n\n0,5;-0,25;1,75;3",
        "0.5\n(0.25)\n1.75\n3",
        "0,5\t(0,25)\t1,75\t3",
        '"0,5","(0,25)","1,75",3',
        "\u200e0.5\u00a0\n-0.25\u200b\n1.75\n3",
        "w = np.array([0.5, -0.25, 1.75, 3], dtype=np.float32)",
        "Layer 3\n[0.5, -0.25,\n\n 1.75, 3]",
        "(0.5, -0.25, 1.75, 3)",
        '\ufeff"Gewicht (Schicht 3)"\r\n"0,5"\r\n"-0,25"\r\n"1,75"\r\n3\r\n',
        "a,b,c,d\n0.5,-0.25,1.75,3",
        "# saved by NumPy 2.1\n5.0e-01\n-2.5e-01\n1.75e+00\n3.0e+00\n",
        "# Layer 3\n\n0.5\n-0.25\n1.75\n3",
        "Here are the weights:\n\n```\n0.5\n-0.25\n1.75\n3\n```",
        "0.5\r-0.25\r1.75\r3",
        str(VALUES),
        "[0.5,-0.25,1.75,3]",
        "{0.5, -0.25, 1.75, 3}",
        str(np.array(VALUES)),
        repr(np.array(VALUES, np.float16).reshape(2, 2)),
        str(np.array(VALUES).reshape(2, 2)),
        repr(list(np.array(VALUES, np.float32))),
        repr(torch.tensor(VALUES, dtype=torch.bfloat16)),
        repr(torch.nn.Parameter(torch.tensor(VALUES))),
        repr(torch.tensor(VALUES, requires_grad=True).view(2, 2)),
        "tensor([ 0.5000, -0.2500,  1.7500,  3.0000], device='cuda:0')",
    ],
)
def test_read_numbers_accepts_common_text_formats(text):
    assert read_numbers(text).values == VALUES


@pytest.mark.parametrize("text", ["1,2,3,4", "1, 2, 3, 4", "[1,2,3,4]", "[[1,2],[3,4]]", "1;2;3;4"])
def test_integers_are_not_read_as_decimals(text):
    assert read_numbers(text).values == [1, 2, 3, 4]


def test_bracketed_rows_are_never_decimals():
    assert read_numbers("[[0,12], [3,4]]").values == [0, 12, 3, 4]


def test_description_reports_assumptions():
    description = read_numbers("weights\n0,25\n1,5").description
    assert description == "Read 2 numbers, with decimal commas, skipping the title “weights”."


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("1,5", "one number or two"),
        ("1,2\n3,4", "one number or two"),
        ("0.5 0,25", "could be"),
        ("0.5; 1,5", "one number or two"),
        ("0,5,-0,05", "decimals or integers"),
        ("1,234 5,678", "thousands"),
        ("1,234.5", "thousands"),
        ("1.234,5", "thousands"),
        ("1.234,5; 2,5", "could be"),
        ("1.234,5\n2,5", "could be"),
        ("2,5\n-1.234,5\n7,25", "Line 2: .* has a point"),
        ("1\u202f234,5", "one number or two"),
        ("1 234,5; 2 345,6", "one number or two"),
        ('"1,234","5,678"', "thousands"),
        ("[1,2;3,4]", "one number or two"),
        ("[1,5 2,5]", "one number or two"),
        ("[1,5, 2,5]", "one number or two"),
        ("[0.5 0,25]", "one number or two"),
        ("[0,25]", "one number or two"),
        ("[0,05,1,25]", "one number or two"),
        ("[0.5,,0.25]", "empty cell"),
        ("[1]  0.5 -0.25", "starts with an index"),
        ("   weight\n0  0.5\n1  0.25", "row numbers"),
        ("1. 0.5\n2. 0.25", "row numbers"),
        ("0,0.5\n1,0.25", "row numbers"),
        ("weight bias\n0.5 0.1\n0.25 0.2", "several columns"),
        ("w: 1 2 3\n4 5 6", "“w:” is not"),
        ("w = .5\n4", "“w” is not"),
        ("0.5,,0.25", "empty cell"),
        (",weight\n0,0.5\n1,0.25", "several columns"),
        (repr(torch.zeros(5000)), "truncated printout"),
        ("0.5 abc 0.25\n1", "“abc” is not"),
        ("w 0.5\n0.25", "“w” is not"),
        ("Head 2 (scale 0.5)\n0.25", "If the line is a title"),
        ("1. Layer\t0.5\n0.25", "“Layer” is not"),
        ("Error: division by zero\n0.25", "Line 1: “Error:” is not"),
        ("Loading...\n0.25", "Line 1: “Loading...”"),
        ("nan\n0.5", "“nan” is not"),
        ("1_000 2", "“1_000” is not"),
        ("0.5-0.25", "is not a finite number"),
        ("1e999", "too large"),
        (" \r\n", "no numbers"),
        pytest.param("1 " * (MAX_WEIGHT_COUNT + 1), "the maximum is 65,536", id="too many"),
    ],
)
def test_ambiguous_or_invalid_text_is_rejected(text, reason):
    with pytest.raises(MenobitError, match=reason):
        read_numbers(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,5\n1,25\n-2,75", [0.5, 1.25, -2.75]),
        ("1,23E-02\n-4,56E-03", [0.0123, -0.00456]),
        ("1,5\n3\n2,5", [1.5, 3, 2.5]),
        ("(0.34)\n0.61", [-0.34, 0.61]),
        ("(0,34)\n0,61", [-0.34, 0.61]),
        ("(0.34)\n(0.61)", [-0.34, -0.61]),
        ("tensor(0.34)", [0.34]),
        ("(0.34,)", [0.34]),
        ("a,b\n0,25", [0, 25]),
        ("1e-3,2e-3\n3e-3,4e-3", [0.001, 0.002, 0.003, 0.004]),
        ("1,234;2,345", [1.234, 2.345]),
        ("1,2,-3,4", [1, 2, -3, 4]),
        ("1,2,-3", [1, 2, -3]),
        ("1,2,(3),4", [1, 2, -3, 4]),
        ('0,25,"3"', [0, 25, 3]),
        ("0.5,1,-2,3", [0.5, 1, -2, 3]),
        ("[1,2,-3,4]", [1, 2, -3, 4]),
        ("[1,2e-3,4]", [1, 0.002, 4]),
    ],
)
def test_decimal_marks_and_signs_are_parsed(text, expected):
    assert read_numbers(text).values == expected


@pytest.mark.parametrize(
    "title",
    [
        "Layer 3 head 2", "Llama 3.2", "4-bit weights", "Weights, layer 3", "Qwen2.5 0.5B", "w",
        "Layer 3 - head 2", "Layer: 3", "Gewichte (Schicht 3)", "权重", "#weights", "Weights...",
        "model.layers.0.mlp.up_proj.weight", "8 bit weights", "Error weights", "Run #2",
        "Layer - 3", "2.5 bit weights", "1. Layer",
    ],
)  # fmt: skip
@pytest.mark.parametrize("column", ["0,34\n-0,61", "0.34\n-0.61"])
def test_title_is_skipped_and_reported(title, column):
    values, description = read_numbers(f"{title}\n{column}")
    assert values == [0.34, -0.61] and f"skipping the title “{title}”" in description


@pytest.mark.parametrize(
    "cell",
    [
        "#DIV/0!", "#N/A", "#WERT!", "#ДЕЛ/0!", "#NAME?", "####", "Err:502", "N/A", "n.a.", "NA",
        "NaN", "-inf", "<NA>", "null", "None", "TRUE", "-", "?", "1-Mar", "0.34kg", "12%", "O.34",
        "#div/0!",
    ],
)  # fmt: skip
@pytest.mark.parametrize("index", [0, 1, 2])
def test_non_numeric_cell_is_reported_in_any_row(cell, index):
    column = ["0,34", "-0,61"]
    column.insert(index, cell)
    for titles in ([], ["Layer 3"]):
        expected = f"Line {len(titles) + index + 1}: “{cell}” is not a finite number"
        with pytest.raises(MenobitError, match=re.escape(expected)):
            read_numbers("\n".join(titles + column))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Layer 3\n0,34\n\n-0,61", "Line 3: an empty cell"),
        ("weight\n\n0.34\n-0.61", "Line 2: an empty cell"),
        ("0.34,0.61-,1.5", "Line 1: “0.61-” is not"),
        ('0.34\r\n""\r\n-0.61', "Line 2: an empty cell"),
        ("0.1\t0.2\n\t\n0.3\t0.4", "Line 2: an empty cell"),
        ("0,34\t\t-0,61", "Line 1, cell 2: an empty cell"),
        ("\t0.34\t-0.61", "Line 1, cell 1: an empty cell"),
        ("0.1\t\n0.3\t0.4", "Line 1, cell 2: an empty cell"),
        ("0.1,0.2,\n0.3,0.4,0.5", "Line 1, cell 3: an empty cell"),
        ("0,1;0,2\n;0,4", "Line 2, cell 1: an empty cell"),
        ('"0.1","","0.3"', "Line 1, cell 2: an empty cell"),
        ("[0.1,\n0.2, , 0.3]", "Line 2, cell 2: an empty cell"),
        ("\n0,34\n-0,61\nSum\t-0,27", "Line 4: “Sum” is not"),
        ("#N/A\t0,34\n0,1\t0,2", "Line 1: “#N/A” is not"),
        ("Row 1\t1.5\n2.5", "Line 1: “Row” is not"),
        ("0,34\n0.5\n-0,61", "Line 2: “0.5” has a point"),
        ("0.34\n0,5\n-0.61", "Line 2: “0,5” could be"),
        ("0.34 (0.02)\n0.61 (0.03)", "Line 1: “(0.02)” could be a negative"),
        ("[0.61, (0.34)]", "Line 1: “(0.34)” could be a negative"),
        ("(1,2)\n(3,4)", "Line 1: “(1,2)” could be a negative"),
        ("1,0\n0,1\n1,1", "Line 1: “1,0” could be one number or two"),
        ("0.5\t0.1\n0.3\n0.2\t0.4", "Line 2, cell 2: an empty cell"),
        ("0,5\n1,3\n2,7", "Line 1: “0,5” could be one number or two"),
        ("index,weight\n0,25\n1,30", "Line 1: “index,weight” names several columns"),
        ("0,1,2\n0.5,0.25,0.1", "Line 1: “0” and the rest of the first row could be column"),
    ],
)
def test_error_names_line_cell_and_cause(text, expected):
    with pytest.raises(MenobitError, match=re.escape(expected)):
        read_numbers(text)


def test_comma_mode_resolves_ambiguous_text():
    assert read_numbers("1,234\n5,678", "decimal").values == [1.234, 5.678]
    assert read_numbers("1,234\n5,678", "separator").values == [1, 234, 5, 678]
    assert read_numbers("[1,5 2,5]", "decimal").values == [1.5, 2.5]
    with pytest.raises(MenobitError, match=r"Line 2: “1\.234,5” is not a number with a decimal"):
        read_numbers("2,5\n1.234,5", "decimal")


def test_description_reports_signs_and_blank_lines():
    assert read_numbers("w\n\n(0.5) \t1\n\n2\t3").description == (
        "Read 4 numbers, skipping the title “w”, starting at line 3, taking 1 in parentheses as "
        "negative, skipping the blank lines between rows."
    )
