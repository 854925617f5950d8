"""The bodies of `/v1/rerank`, in the shape that vLLM's and Cohere's clients speak."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal, TypeVar

from pydantic import BaseModel, Field
from pydantic.json_schema import SkipJsonSchema

from hf_bis.answers.steps import split_steps, text_of
from hf_bis.data.problems import Problem, check_unicode
from hf_bis.errors import InputError
from hf_bis.images.inputs import data_in
from hf_bis.images.pictures import MAX_PIXELS, check_image, open_image, padded_size
from hf_bis.ranking.ranking import rank_scores
from hf_bis.ranking.rules import Rule, finite_score
from hf_bis.ranking.scorers import OnOverflow, Scores
from hf_bis.serving.limits import Limits

# Pillow hands some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

_Item = TypeVar("_Item")
# Otherwise a list of a million wrong items makes a million errors.
Few = Annotated[list[_Item], Field(fail_fast=True)]


class ImageUrl(BaseModel):
    """An image as a data URI. No other URL is fetched."""

    url: str


class ImagePart(BaseModel):
    """A part of a query, as in OpenAI's chat messages."""

    type: Literal["image_url"]
    image_url: ImageUrl | str

    @property
    def url(self) -> str:
        return self.image_url if isinstance(self.image_url, str) else self.image_url.url


class TextPart(BaseModel):
    """A part of a query or a document."""

    type: Literal["text"]
    text: str


class Query(BaseModel):
    """A question with its images."""

    content: Few[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


class Parts(BaseModel):
    """A solution in parts."""

    content: Few[TextPart]


class Document(BaseModel):
    """A solution's text."""

    text: str


class RerankRequest(BaseModel):
    """One question, and the solutions to rank. Other fields, such as `model`, are ignored."""

    query: str | Query = Field(examples=["What is 3 + 4?"])
    documents: Few[str | Few[str] | Document | Parts] = Field(
        description="Each is a text, which is split into steps, or a list of steps.",
        examples=[["3 + 4 = 7.\n\nThe answer is 7.", ["3 + 4 = 8.", "The answer is 8."]]],
    )
    images: Few[str] = Field([], description="Data URIs, after any in the query.", examples=[[]])
    image: SkipJsonSchema[object] = None
    top_n: int | None = Field(None, ge=0, description="How many results to give; by default, or with 0, all.")
    return_documents: bool | None = Field(True, description="Whether results repeat their text and steps.")
    rule: Rule = Field("mean", description="How step scores combine into relevance_score.")
    discount: float = Field(0, ge=0, description="Step scores count less by this many times their uncertainty.")
    on_overflow: OnOverflow = Field("error", description="With nan, steps past the length limit are null.")


class Result(BaseModel):
    """One solution's place."""

    index: int
    relevance_score: float = Field(description="0 for a solution that is empty or has an unscored step.")
    step_scores: list[float | None]
    step_uncertainties: list[float | None] | None = Field(default=None, description="With the Beta-Binomial head.")
    document: Document | None = None
    steps: list[str] | None = None


class RerankResponse(BaseModel):
    """The solutions, best first."""

    id: str
    model: str
    fingerprint: str = Field(description="Changes whenever the model's scores could.")
    results: list[Result]


@dataclass(frozen=True)
class Asked:
    """A request that is within the limits."""

    request: RerankRequest
    problem: Problem

    @classmethod
    def of(cls, request: RerankRequest, limits: Limits) -> "Asked":
        """Raises `InputError` for anything that can be seen without the model."""
        if request.image is not None:
            raise InputError("The field for pictures is images, a list of data URIs.")
        parts = (
            request.query.content if isinstance(request.query, Query) else [TextPart(type="text", text=request.query)]
        )
        urls = [each.url for each in parts if isinstance(each, ImagePart)]
        for name, count, limit in (
            ("images", len(urls) + len(request.images), limits.images),
            ("documents", len(request.documents), limits.candidates),
        ):
            if count > limit:
                raise InputError(f"The request has {count:,} {name}, and the limit is {limit:,}.")
        question = "\n".join(each.text for each in parts if isinstance(each, TextPart))
        candidates = list(map(_candidate, request.documents))
        check_unicode(question, candidates)
        steps, images = list(map(split_steps, candidates)), _images([*urls, *request.images])
        return cls(request, Problem(question, steps, images, place="Request"))

    def results(self, scores: Scores) -> list[Result]:
        """Best first."""
        request, results = self.request, []
        for each in rank_scores(scores, rule=request.rule, discount=request.discount):
            if request.on_overflow == "error" and any(map(math.isnan, each.step_scores)):
                raise InputError(
                    f"Candidate {each.index} is past the model's length limit, images and question included. Pass "
                    'on_overflow="nan" (--on-overflow nan) to leave the steps that do not fit unscored.'
                )
            result = Result(
                index=each.index,
                relevance_score=max(each.score, finite_score([], request.rule)),
                step_scores=_with_null(each.step_scores),
            )
            if each.uncertainties is not None:
                result.step_uncertainties = _with_null(each.uncertainties)
            if request.return_documents:
                result.document = Document(text=text_of(_candidate(request.documents[each.index])))
                result.steps = self.problem.steps[each.index]
            results.append(result)
        return results[: request.top_n or None]


def _with_null(values: list[float]) -> list[float | None]:
    return [None if math.isnan(each) else each for each in values]


def _candidate(document: str | list[str] | Document | Parts) -> str | list[str]:
    if isinstance(document, Parts):
        return "\n".join(each.text for each in document.content)
    return document.text if isinstance(document, Document) else document


def _images(uris: list[str]) -> list[bytes]:
    """Their files' bytes, which nothing later takes for a path or a URL."""
    contents, pixels = [], 0
    for number, uri in enumerate(uris):
        if not (content := data_in(uri)):
            raise InputError(
                f"Image {number} is not a data URI, such as data:image/png;base64,iVBOR... The server opens no path "
                "and fetches no URL."
            )
        image = open_image(content, str(number), formats=_FORMATS)
        if (pixels := pixels + math.prod(padded_size(image))) > MAX_PIXELS:
            raise InputError(f"The images together are past the limit of {MAX_PIXELS:,} pixels; scale them down.")
        check_image(content, str(number))
        contents.append(content)
    return contents
