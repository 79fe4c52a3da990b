"""The vector view in Chromium, against the reference figures."""

import json
from urllib.parse import urlencode

import pytest
from page_layout import check_fits_phone
from reference_figures import GROUP

from menobit.report.workbench.presets import PRESETS


def wait_for_results(page):
    page.wait_for_selector("body[data-state=ready], body[data-state=failed]")


def set_controls(page, **settings):
    for name, value in settings.items():
        control = page.locator(f"[name={name}]")
        if name in ("bits", "scheme"):
            page.check(f"[name={name}][value='{value}']")
        elif name in ("source", "kind", "clip", "commas"):
            control.select_option(value)
        else:
            control.fill(str(value))
    wait_for_results(page)


def get_rows(page, part):
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return page.eval_on_selector_all(f"#{part} tbody tr", cells)


def get_text(page, part):
    return " ".join(page.text_content(f"#{part}").split())


def parse_number(cell):
    return float(cell.replace("−", "-"))


def get_trace(page, part, name):
    return page.evaluate(f"document.getElementById('{part}').data.find(t => t.name == '{name}')")


@pytest.fixture
def view(page, server_url):
    """The vector view with its default settings. Reusing the document saves loading Plotly."""
    if page.url.partition("#")[0] == f"{server_url}/":
        page.evaluate("history.replaceState(null, '', '/'), loadSettings(), refreshResults()")
    else:
        page.goto(server_url)
    wait_for_results(page)
    return page


def paste_numbers(page, text):
    """Replace the text area's content from the clipboard."""
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    page.press("[name=numbers]", "ControlOrMeta+A")
    page.press("[name=numbers]", "ControlOrMeta+V")
    assert page.input_value("[name=numbers]") == text.replace("\r", "")
    wait_for_results(page)


def test_pasted_spreadsheet_cells_are_read(view):
    set_controls(view, source="pasted")
    titles = ["Layer 3 head 2", "Llama 3.2", "4-bit weights", "Weights, layer 3"]
    for text, expected, description in [
        *((f"{title}\r\n0,34\r\n-0,61\r\n", [0.34, -0.61], f"title “{title}”") for title in titles),
        ("0,5\n1,25\n-2,75", [0.5, 1.25, -2.75], "with decimal commas"),
        ("1,23E-02\n-4,56E-03", [0.0123, -0.00456], "with decimal commas"),
        ("(0.34)\n0.61", [-0.34, 0.61], "1 in parentheses as negative"),
    ]:
        paste_numbers(view, text)
        assert [parse_number(row[1]) for row in get_rows(view, "elements")] == expected
        assert description in get_text(view, "description")


def test_pasted_cell_without_a_number_is_named(view):
    set_controls(view, source="pasted")
    first_cells, later_cells = ["#DIV/0!", "#N/A", "Err:502", "N/A"], ["#DIV/0!", "NaN", "-"]
    for text, expected in [
        ("Layer 3\n0,34\n\n-0,61", "Line 3: an empty cell"),
        ("0,34\t\t-0,61", "Line 1, cell 2: an empty cell"),
        *((f"{cell}\n0,34\n-0,61", f"Line 1: “{cell}” is not") for cell in first_cells),
        *((f"0,34\n{cell}\n-0,61", f"Line 2: “{cell}” is not") for cell in later_cells),
        ("0,34\n-0,61\nSum\t-0,27", "Line 3: “Sum” is not"),
    ]:
        paste_numbers(view, text)
        assert view.inner_text("label:has([name=numbers]) + .warning").startswith(expected)
        assert view.locator("#summary.stale").count()


def test_storage_breakdown_and_bit_budget_match_reference(view):
    assert "64×4 codes + 4×16 scales = 320 bits = 40 bytes" in get_text(view, "summary")
    assert "3.20×nominally 4.00×" in get_text(view, "summary")
    assert "not model quality" in get_text(view, "summary")
    assert get_trace(view, "tradeoff", "Bytes")["y"] == [160, 96, 64, 48, 40, 36, 34]
    assert [row[0] for row in get_rows(view, "schemes")] == ["160", "96", "64", "48", "40", "36"]
    assert [row[1] for row in get_rows(view, "widths")[1:]] == ["8", "8", "16", *["none fits"] * 4]
    set_controls(view, ceiling=4.25)
    assert "the best format is int4 in groups of 64" in get_text(view, "widths")
    view.click("#use-int4")
    set_controls(view, ceiling=4.24)
    assert "34 bytes" in get_text(view, "summary") and get_rows(view, "widths")[3][1] == "none fits"
    set_controls(view, group=16, keep=1)
    assert "63×4 codes + 4×16 scales + 1×22 outliers = 338 bits = 43 bytes" in get_text(
        view, "summary"
    )
    assert "2.98×" in get_text(view, "summary")
    set_controls(view, keep=0, scheme="asymmetric")
    assert "48 bytes" in get_text(view, "summary")
    assert not view.locator("main .warning").count()
    set_controls(view, kind="fp8-e4m3", ceiling=5)  # its table has symmetric formats
    view.click("#use-int3")
    wait_for_results(view)
    assert "within the budget" in get_text(view, "summary") and "offset" not in get_text(
        view, "summary"
    )
    set_controls(view, scheme="symmetric", group=1, bits=1)
    assert "larger than the original: 136 bytes against 128" in get_text(view, "summary")
    assert "decodes to zero" in get_text(view, "summary")
    assert {row[3] for row in get_rows(view, "elements")} == {"0"}


def test_reference_group_is_quantized_and_persists_after_reload(view):
    set_controls(view, source="pasted", numbers=" ".join(f"{float(w):.3f}" for w in GROUP))
    view.reload()
    wait_for_results(view)
    codes = [3, 6, -7, -3, 3, -4, 3, 7, -6, -2, 3, -5, 2, 7, -5, -1]
    assert [parse_number(row[2]) for row in get_rows(view, "elements")] == codes
    [[_, value_range, scale, _, _, mse, max_error]] = get_rows(view, "groups")
    assert (value_range, scale, mse) == ("−0.743 to 0.704", "0.743 / 7 = 0.1061", "0.000716")
    assert parse_number(max_error) == pytest.approx(0.051, abs=5e-4)
    assert get_trace(view, "levels", "Decoded")["y"] == pytest.approx(
        [0.743 / 7 * c for c in codes]
    )

    set_controls(view, numbers="7 2.5 -2.5 0.5")
    assert [parse_number(row[2]) for row in get_rows(view, "elements")] == [7, 3, -3, 1]
    set_controls(view, numbers="7 1 2 3 6 5 4 3", ceiling=8)
    assert get_rows(view, "widths")[3][:3] == ["int4", "4", "8"]  # the smallest is not the best


def test_each_outlier_method_reduces_error(view):
    def get_mse():
        return parse_number(view.locator(".tiles dd").nth(2).evaluate("dd => dd.firstChild.data"))

    baseline_mse = get_mse()
    view.click("text=Inject an outlier")
    wait_for_results(view)
    assert get_mse() > 5 * baseline_mse
    set_controls(view, keep=1)
    assert get_mse() < 1.2 * baseline_mse and get_rows(view, "elements")[21][2] == "FP16"
    assert get_trace(view, "levels", "FP16 outlier")["x"] == [21]
    set_controls(view, keep=0, group=64)
    single_group_mse = get_mse()
    set_controls(view, clip="search")
    assert get_mse() < single_group_mse
    set_controls(view, clip="none")
    view.check("[name=rotate]")
    wait_for_results(view)
    assert get_mse() < single_group_mse / 4 and "64×1 signs" in get_text(view, "summary")
    view.uncheck("[name=rotate]")
    set_controls(view, kind="fp8-e4m3")
    assert "64×8 codes + 1×16 scales" in get_text(view, "summary")
    assert get_rows(view, "elements")[21][2] == "448"


def test_presets_match_their_names_and_formulas(view):
    # u is 0.618 and then 0.472, whose Gaussian quantiles are 0.3003 and −0.0699.
    assert PRESETS["centred"].create_values(2) == [0.090, -0.021]
    values = {name: preset.create_values(4096) for name, preset in PRESETS.items()}
    assert min(values["positive"]) > 0 and max(values["outlier"]) == 4
    assert 0.45 < values["pruned"].count(0) / 4096 < 0.55
    assert max(values["heavy"]) > 3 * max(values["centred"])
    set_controls(view, source="heavy", count=4096)
    assert PRESETS["heavy"].formula in get_text(view, "description")
    set_controls(view, start=4032)
    assert [parse_number(row[1]) for row in get_rows(view, "elements")] == values["heavy"][4032:]


def test_file_upload_and_error_messages(view):
    set_controls(view, source="pasted")
    for encoding in ("utf-8", "utf-16-le"):
        content = f"\ufeff<i>{encoding}</i>\r\n0,25\r\n".replace("<i>", "in <i>").encode(encoding)
        file = {"name": "w.csv", "mimeType": "text/csv", "buffer": content}
        view.set_input_files("[type=file]", file)
        view.wait_for_selector(f"#description:has-text('<i>{encoding}</i>')")
        wait_for_results(view)
        assert get_rows(view, "elements")[0][1] == "0.25"
    for pasted, message in [("<b>1</b>", "“<b>1</b>” is not"), ("1,5", "one number or two")]:
        set_controls(view, numbers=pasted)
        assert message in get_text(view, "numbers-server-message")
    set_controls(view, numbers="1 2", keep=2)
    assert "from 0 to 1" in get_text(view, "keep-server-message")
    set_controls(view, keep=1)
    assert not view.locator("form .warning:visible").count()
    set_controls(view, numbers="1,5\n2,5", commas="decimal")
    assert [row[1] for row in get_rows(view, "elements")] == ["1.5", "2.5"]


def test_pasted_numbers_reset_outliers_and_persist_across_views(view):
    for settings in ({"source": "pasted", "numbers": "1 2 3"}, {"numbers": "3 2 1"}):
        view.click("text=Inject an outlier")
        view.wait_for_selector("#description:has-text('in place of')")
        set_controls(view, **settings)
        assert [row[1] for row in get_rows(view, "elements")] == settings["numbers"].split()

    set_controls(view, numbers="0,5\n-0,25", bits=3)
    link = view.url
    view.click("nav >> text=Model")
    view.click("nav >> text=Vector")
    view.wait_for_selector("#summary:has-text('2×3 codes')")
    assert view.input_value("[name=numbers]") == "0,5\n-0,25" and view.url == link

    # The URL of this text would be longer than Chromium allows.
    set_controls(view, numbers="1 2 3" + ";" * 800_000)
    view.reload()
    view.wait_for_selector("#summary:has-text('3×3 codes')")
    assert "too long for a link" in get_text(view, "link-message")


def test_invalid_value_gets_message_beside_its_control(page, server_url):
    page.goto("about:blank")  # so that the link loads a document
    invalid = {"bits": "9", "clip": "<b>", "rotate": "off", "group": "many", "source": "x"}
    page.goto(f"{server_url}/#{urlencode(invalid)}&keep=1&bit=3")
    wait_for_results(page)
    assert "int4-g16-keep1" in get_text(page, "summary") and "signs" not in get_text(
        page, "summary"
    )
    for name, value in invalid.items():
        message = page.text_content(f"form > :has([name={name}]) + .warning")
        assert message.startswith(f"The link's {name}={value} is not valid.")
    assert get_text(page, "link-message").endswith("lacks: bit.")
    set_controls(page, bits=3)
    assert page.locator("form .warning:visible").count() == len(invalid) - 1

    # An empty bit budget dims only the table that needs it.
    set_controls(page, ceiling="", bits=2)
    message = page.text_content("label:has([name=ceiling]) + .warning")
    assert message == "The bit budget must be a number from 1 to 64."
    assert "63×2 codes" in get_text(page, "summary")
    assert page.eval_on_selector_all(".stale", "parts => parts.map(part => part.id)") == ["widths"]
    set_controls(page, ceiling=1.5)
    assert not page.locator(".stale, #ceiling-server-message").count()
    assert "Nothing usable fits" in get_text(page, "widths")  # only symmetric 1-bit is that small
    assert get_rows(page, "widths")[0] == ["int1", "symmetric 1-bit decodes to zero"]
    assert not page.locator("#widths .best").count()
    legend = get_text(page, "widths").partition("Nothing usable")[2]
    columns = page.locator("#widths thead th").all_inner_texts()[1:-1]
    assert len(columns) == 4 and all(column in legend for column in columns)

    assert not page.is_visible("#grouping")
    set_controls(page, group=128)
    assert "length is only 64" in page.inner_text("form > :has([name=group]) + #grouping")


def test_stale_response_never_replaces_a_newer_one(view):
    # The first request's response is delayed, and ignores the attempt to abort it.
    view.evaluate("""() => {
        const realFetch = fetch, delay = new Promise(resolve => window.release = resolve);
        window.fetch = async (url, { signal, ...options }) => {
            window.fetch = realFetch;
            const body = await (await realFetch(url, options)).text();
            await delay;
            setTimeout(() => document.body.classList.add("delivered"), 300);
            return new Response(body);
        };
    }""")
    view.check("[name=bits][value='2']")
    set_controls(view, bits=3)
    view.evaluate("release()")
    view.wait_for_selector("body.delivered")
    assert "64×3 codes" in get_text(view, "summary")


def test_keyboard_input_dark_theme_and_narrow_viewport(view):
    view.focus("[name=group]")
    for key in ("Tab", "ArrowLeft", "Tab", "ArrowRight"):
        view.keyboard.press(key)
    wait_for_results(view)
    assert "int3-g16-offset" in get_text(view, "summary")
    assert view.url.endswith("#bits=3&scheme=asymmetric")

    light = json.dumps(get_trace(view, "levels", "Decoded")["marker"])
    view.emulate_media(color_scheme="dark")
    changed = f"JSON.stringify(levels.data[3].marker) != JSON.stringify({light})"
    view.wait_for_function(f"() => {changed}")
    check_fits_phone(view)
    set_controls(view, bits=8, ceiling=12)
    view.check("[name=rotate]")
    wait_for_results(view)
    check_fits_phone(view)
    label = "cell => getComputedStyle(cell, '::before').content"
    assert view.eval_on_selector("#elements td:last-child", label) == '"Error"'
