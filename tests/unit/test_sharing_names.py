from offramp.warehouse_export.delta_sharing.names import assign_table_names


def test_names_are_safe_in_a_url_and_unique_without_regard_to_case():
    assert assign_table_names(["billing.invoices", "Line Items/#?", "größen"]) == {
        "billing.invoices": "billing_invoices",
        "Line Items/#?": "Line_Items___",
        "größen": "größen",
    }
    shared_names = assign_table_names(["billing.invoices", "billing_invoices", "Billing_Invoices"]).values()
    assert len({name.lower() for name in shared_names} - {"billing_invoices"}) == 3
