"""The complete specification of a run, and the selection of a setup for each piece."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from millscan.config.products import ERROR_ATTRIBUTE_KEY, PieceAttributes, split_attribute_values
from millscan.config.setup import Setup
from millscan.config.site import Site

WRONG_RECIPE_PREFIX = "wrong recipe"
"""The start of a doubt that later attributes cannot resolve."""


class SetupSelection(NamedTuple):
    """The result of selecting a setup for a piece.

    Attributes:
        setup: The setup of the matching product, or else the line's default setup.
        attributes: All of the piece's attributes, including those parsed from its name.
        doubt: The reason why the setup may be wrong, or None. A doubt puts the piece on hold.
    """

    setup: Setup
    attributes: PieceAttributes
    doubt: str | None


@dataclass(frozen=True, slots=True)
class Job:
    """The specification of a run: its site, setups and output options.

    Attributes:
        site: The lines and cameras to inspect.
        setups: By ID, the active setups and any superseded ones that a piece still uses.
        active_setup_ids: The active setup's ID by (line name, product name). The product None is
            the line's default, for a piece that matches no product.
        output_directory: The results directory.
        draw: Whether to save frames annotated with their detections.
        append: Whether a replay may add to a run that had other inputs or settings.
        launch_id: Distinguishes this launch of millscan from earlier launches of the same run.
        run_id: The ID of the run. It is empty until the output directory has been opened.
    """

    site: Site
    setups: dict[str, Setup]
    active_setup_ids: dict[tuple[str, str | None], str]
    output_directory: Path
    draw: bool = False
    append: bool = False
    launch_id: str = ""
    run_id: str = ""

    def get_active_setups(self) -> list[Setup]:
        """Return the active setups, starting with the default setup of the first line."""
        return [self.setups[setup_id] for setup_id in self.active_setup_ids.values()]

    def get_active_setup(self, line_name: str, product_name: str | None) -> Setup:
        """Return the active setup for the product `product_name` on the line `line_name`.

        The line's default setup is returned for None, and for a product that it no longer makes.
        """
        return self.setups[
            self.active_setup_ids.get((line_name, product_name))
            or self.active_setup_ids[line_name, None]
        ]

    def select_setup(
        self, line_name: str, piece_name: str, provided_attributes: PieceAttributes
    ) -> SetupSelection:
        """Select the setup of the first of the line's products that matches a piece's attributes.

        If the line has products, the result has a doubt when none of them matches, or when the
        attributes could not be read. It also has one when an attribute that determines the product
        or the size has conflicting values.

        Args:
            line_name: The line that the piece is on.
            piece_name: The line's `attributes.pattern` extracts further attributes from it.
            provided_attributes: The attributes from the piece's files and from the plant's
                messages. They take precedence over those in `piece_name`.
        """
        settings = self.site.lines[line_name].attributes
        pattern = settings.pattern
        attributes = (
            extract_match_attributes(pattern and re.search(pattern, piece_name))
            | provided_attributes
        )
        products = self.site.get_line_products(line_name)
        product_name = next(
            (
                name
                for name, product in products.items()
                if product.matches_attributes(name, attributes)
            ),
            None,
        )
        doubt = None
        if products and ERROR_ATTRIBUTE_KEY in attributes:
            doubt = f"unknown product: {attributes[ERROR_ATTRIBUTE_KEY]}"
        elif products and product_name is None:
            condition_keys = dict.fromkeys(
                key for name, product in products.items() for key in product.get_conditions(name)
            )
            descriptions = (
                f"{key} is {attributes[key]}" if key in attributes else f"no {key}"
                for key in condition_keys
            )
            doubt = f"unknown product: {', '.join(descriptions)}"
        elif product_name is not None:
            conditions = products[product_name].get_conditions(product_name)
            doubt = _describe_conflict(WRONG_RECIPE_PREFIX, conditions, attributes)
        doubt = doubt or _describe_conflict(
            "unknown size", filter(None, (settings.width_from, settings.length_from)), attributes
        )
        return SetupSelection(self.get_active_setup(line_name, product_name), attributes, doubt)

    def get_unannounced_doubt(self, line_name: str, attributes: PieceAttributes) -> str | None:
        """Return the doubt for a piece whose announcement is missing, if it could have mattered.

        Args:
            line_name: A line on which the plant announces pieces.
            attributes: The piece's attributes from other sources. There is no doubt if they match
                a product and rule out every earlier one.
        """
        for name, product in self.site.get_line_products(line_name).items():
            if missing_names := product.list_missing_attributes(name, attributes):
                return f"unknown product: no message announced its {' or '.join(missing_names)}"
            if missing_names is not None:
                break
        return None


def _describe_conflict(
    prefix: str, attribute_names: Iterable[str], attributes: PieceAttributes
) -> str | None:
    """Return a doubt for the first of `attribute_names` that has several values, if any has."""
    for name in attribute_names:
        if len(values := split_attribute_values(attributes.get(name, ""))) > 1:
            return f"{prefix}: {name} is given as {' and as '.join(values)}"
    return None


def extract_match_attributes(match: re.Match[str] | str | None) -> PieceAttributes:
    """Return the non-empty named groups of `match` as attributes, except `piece` and `counter`.

    The names are case-folded. The result is empty if `match` is not an `re.Match`.
    """
    groups = match.groupdict() if isinstance(match, re.Match) else {}
    return {
        name.casefold(): value
        for name, value in groups.items()
        if value and name not in {"piece", "counter"}
    }
