"""Tests the generator of the command, config and Python API references."""

import inspect

import pytest

from docs import generate_reference


@pytest.mark.parametrize("page_name", generate_reference.PAGE_RENDERERS)
def test_generated_page_is_current(page_name):
    page = generate_reference.REFERENCE_DIRECTORY / page_name
    is_current = page.read_text() == generate_reference.render_page(page.name)
    assert is_current, f"{page} is out of date. Run `make docs`."


def test_every_config_key_has_a_description():
    descriptions = generate_reference.load_key_descriptions()
    keys = generate_reference.collect_key_values()
    assert descriptions["training"].keys() == keys["training"].keys()
    assert descriptions["adaptation"].keys() == keys["adaptation"].keys()
    assert keys["youtube8m"].keys() - keys["training"].keys() <= descriptions["youtube8m"].keys()
    assert descriptions["youtube8m"].keys() <= keys["youtube8m"].keys()
    assert all(text for group in descriptions.values() for text in group.values())


def test_render_docstring_converts_google_sections_to_markdown():
    docstring = """Scales clips.

    Args:
        clips: An array of shape
            [B, T]: float32.
        factor: The scale.

    Returns:
        The scaled clips.

    Raises:
        InputError: If `factor` is 0.

    A closing note.
    """
    assert generate_reference.render_docstring(inspect.cleandoc(docstring)).split("\n\n") == [
        "Scales clips.",
        "**Args:**",
        "- `clips`: An array of shape [B, T]: float32.\n- `factor`: The scale.",
        "**Returns:** The scaled clips.",
        "**Raises:**",
        "- `InputError`: If `factor` is 0.",
        "A closing note.",
    ]
