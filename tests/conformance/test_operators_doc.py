from tests.conformance import operators_doc


def test_page_is_current():
    assert operators_doc.PAGE.read_text() == operators_doc.page(), "run `make operators-doc`"


def test_only_training_is_unsupported():
    missing = operators_doc.unsupported()
    assert {name for domain, name in missing if "training" not in domain} == set()
