"""Checks of a page's layout, as Chromium renders it."""

LAPTOP, PHONE = {"width": 1280, "height": 640}, {"width": 360, "height": 640}


def list_clipped_tables(page):
    """Return the label of each table that would have to be scrolled sideways."""
    script = "tables => tables.filter(t => t.scrollWidth > t.clientWidth).map(t => t.ariaLabel)"
    return page.eval_on_selector_all(".scrollable", script)


def check_fits_phone(page):
    page.set_viewport_size(PHONE)
    page.wait_for_function(f"() => document.documentElement.scrollWidth <= {PHONE['width']}")
    assert list_clipped_tables(page) == []
