import pytest

from offramp.catalog.loader import load_catalog
from offramp_cli.catalog_docs import write_register
from offramp_cli.export.full import export_full
from tests.support.browser import assert_accessible

MARKUP = "<img src=x onerror=alert(1)></td><script>document.title = 'injected'</script> & <b>bold</b>"


def test_register_lists_the_exported_fields_and_is_searchable(example, page, tmp_path):
    catalog = load_catalog(example.catalog)
    manifest = export_full(example.reader_dsn, catalog, example.account, tmp_path / "full").manifest
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page_url = write_register(example.reader_dsn, catalog, tmp_path).as_uri()
    page.goto(page_url)

    listed_tables = page.eval_on_selector_all(
        "section[id]",
        """sections => sections.map(section => [
            section.querySelector("h3").textContent,
            [...section.querySelectorAll(".files code")].map(file => file.textContent),
            [...section.querySelectorAll("tbody th code")].map(field => field.textContent)])""",
    )
    exported_tables = [[table.name, table.files, [field.name for field in table.fields]] for table in manifest.tables]
    service_names = ("export_audit_log", "export_jobs", "export_keys")  # the command line has no such records
    assert [entry for entry in listed_tables if entry[0] not in service_names] == exported_tables
    assert len(listed_tables) == len(exported_tables) + len(service_names)
    text = page.inner_text("main")
    reasons = [entry.reason for entry in (*manifest.excluded, *manifest.dropped_columns)]
    assert [phrase for phrase in (*reasons, "JSON is the exact copy", "utm_content") if phrase not in text] == []

    page.fill("#search", "Conversion_items.conversion_id")
    assert page.locator("tr:visible th code").all_inner_texts() == ["conversion_id"]
    page.click("tr:visible a")
    assert page.locator("tr:target").get_attribute("id") == "t-conversions.id"
    assert page.locator("tr:target").is_visible()
    assert requested_urls == [page_url]


@pytest.fixture
def register(example, page, tmp_path):
    page.goto(write_register(example.reader_dsn, load_catalog(example.catalog), tmp_path).as_uri())
    return page


def test_search_finds_files_lists_the_table_first_and_survives_back(register):
    def search_headings(query):
        register.fill("#search", query)
        return register.locator("section:visible :is(h2, h3)").all_inner_texts()

    all_headings = search_headings("")
    for file_name in ("users.csv", "json/users.json", "users.0002.csv"):
        assert search_headings(file_name) == ["users"]
    assert "Files" in search_headings("manifest.json")
    assert search_headings("excel") == ["Opening a CSV file in Excel"]
    # This table is mentioned by one that comes before it.
    assert search_headings("sites")[0] == "sites"
    headings = search_headings("conversions")
    assert headings[:2] == ["conversions", "conversion_items"]

    register.click("tr:visible a")
    assert register.locator("section:visible :is(h2, h3)").all_inner_texts() == all_headings
    for navigate in (register.go_back, register.reload):
        navigate()
        assert register.input_value("#search") == "conversions"
        assert register.locator("section:visible :is(h2, h3)").all_inner_texts() == headings


@pytest.mark.long
def test_register_fits_a_phone(register):
    register.set_viewport_size({"width": 390, "height": 800})
    assert register.locator(".index").get_by_role("link", name="users").is_visible()
    broken_words_script = """() => [...document.querySelectorAll("h3, table code, .files code, .type, .index a")]
        .flatMap(element => [...element.childNodes].filter(node => /^\\w+$/.test(node.nodeValue ?? "")))
        .filter(node => {
            const range = new Range();
            range.selectNode(node);
            return range.getClientRects().length > 1;
        }).map(node => node.nodeValue)"""
    assert register.evaluate(broken_words_script) == []
    assert_accessible(register)


def test_markup_is_escaped(catalog_project, page, tmp_path):
    catalog_project.database.execute_sql(f"""
        create type "<i>kind" as enum ('<u>one');
        create table "<b>x" (account_id bigint, "<s>y" "<i>kind", hidden text);
        comment on column "<b>x"."<s>y" is $${MARKUP}$$
    """)
    catalog_project.write_catalog(f"""
        [tables."<b>x"]
        description = "{MARKUP}"
        where = "account_id = :account"
        columns = ["account_id", "<s>y"]
        dropped.hidden = "{MARKUP}"
    """)
    catalog = load_catalog(catalog_project.path)
    page.goto(write_register(catalog_project.database.dsn, catalog, tmp_path, "https://x/<b>").as_uri())
    text = page.inner_text("main")
    assert text.count(MARKUP) == 3
    assert all(name in text for name in ("<b>x", "<s>y", "<i>kind", "<u>one"))
    assert page.locator("img, b, i, s, u").count() == 0
    assert page.locator("script").count() == 1


@pytest.mark.long
def test_register_of_a_product_without_events_lists_the_warehouse_tables(example, page, tmp_path):
    catalog = load_catalog(example.catalog).model_copy(update={"events": None})
    page.goto(write_register(example.reader_dsn, catalog, tmp_path).as_uri())
    text = " ".join(page.locator("section:has([id^=warehouse])").all_inner_texts())
    assert "event" not in text.lower()
    assert "every hour: agency, enterprise" in text
    links = page.locator("section:has(#warehouse-tables) a")
    assert links.all_inner_texts() == sorted(catalog.warehouse.tables)
    links.get_by_text("billing.invoices").click()
    assert page.inner_text("section:target h3") == "billing.invoices"
