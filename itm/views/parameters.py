"""The query parameters of each API route. An unknown or repeated parameter is rejected, so that none is ignored."""

from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import Request
from pydantic import BaseModel, Field

from itm.search.name_filter import QueryError

MAX_QUERY_CHARACTERS = 4000
MAX_RESULTS = 1000
MAX_OFFSET = 10_000
MAX_REPEATS = 16
REPEATABLE_NAMES = ("not", "in", "exclude")

Text = Annotated[str, Field(max_length=MAX_QUERY_CHARACTERS)]
Glob = Annotated[str, Field(min_length=1, max_length=1000)]


class Parameters(BaseModel, extra="forbid"):
    pass


class ImageParameters(Parameters):
    name: str
    large: bool = False
    v: str = ""  # The store version. It only prevents a browser from showing an image that has been overwritten.


class ExplainParameters(Parameters):
    caption: Text
    image: str | None = None


class SearchParameters(Parameters):
    text: Text | None = None
    image: str | None = None
    negatives: list[Text] = Field([], alias="not")
    within: list[Glob] = Field([], alias="in")
    exclude: list[Glob] = []
    top: int = Field(10, ge=1, le=MAX_RESULTS)
    offset: int = Field(0, ge=0, le=MAX_OFFSET)
    min_confidence: float = Field(0, ge=0, le=1)

    def to_search_options(self) -> dict[str, Any]:
        """Return the keyword arguments that every search method of `Searcher` accepts."""
        return self.model_dump(exclude={"text", "image", "negatives"})


async def check_repeats(request: Request) -> None:
    """Raise `QueryError` if `request` has too many values for a parameter. FastAPI would use the last of a scalar's."""
    for name in request.query_params:
        count, limit = len(request.query_params.getlist(name)), MAX_REPEATS if name in REPEATABLE_NAMES else 1
        if count > limit:
            raise QueryError(f"The parameter {name[:40]!r} has {count} values, and the limit is {limit}.")


def format_validation_error(error: Mapping[str, Any]) -> str:
    """Describe one `error` of a `RequestValidationError`."""
    name = str(error["loc"][1])[:40]
    if error["type"] == "extra_forbidden":
        return f"{name!r} is not a parameter of this route."
    if error["type"] == "missing":
        return f"The parameter {name!r} is required."
    return f"The parameter {name!r} cannot be {error['input']!r:.40}. {error['msg']}."
