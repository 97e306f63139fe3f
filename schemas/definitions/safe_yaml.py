"""The parser for every YAML file that users hand us."""

from ruamel.yaml import YAML

from stepline.schemas.support.exact_json import MAX_DEPTH


def parser() -> YAML:
    """It raises MaxDepthExceededError past the nesting that JSON is allowed."""
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH  # Its scanner takes longer with each level.
    return yaml
