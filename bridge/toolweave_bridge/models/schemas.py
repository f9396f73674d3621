"""What a script may ask of a model, and what may come back."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from toolweave_bridge.errors import ToolError

Probability = Annotated[float, Meta(ge=0, le=1)]
Text = Annotated[str, Meta(min_length=1)]


class TextBlock(Struct, tag="text"):
    """Text in a prompt, or in an image model's output."""

    text: str


class ImageBlock(Struct, tag="image", rename="camel"):
    """An image in a prompt or an output. In JSON its `data` is base64."""

    data: Annotated[bytes, Meta(min_length=1)]
    mime_type: Annotated[str, Meta(pattern=r"\Aimage/[\w.+-]+\Z")]


class _ChoiceQuestion(Struct, tag="choice"):
    instructions: str
    criteria: Annotated[dict[str, str], Meta(min_length=2)]


class _ScoreQuestion(Struct, tag="score"):
    instructions: str
    criteria: Annotated[list[str], Meta(min_length=2)]


class _BoolQuestion(Struct, tag="bool"):
    instructions: str
    criteria: Annotated[dict[Literal["true", "false"], str], Meta(min_length=2)]


class _ModelName(Struct):
    provider: str
    id: str


class _ClassifyContext(Struct, forbid_unknown_fields=True):
    state: dict[str, Any]
    questions: Annotated[dict[str, _ChoiceQuestion | _ScoreQuestion | _BoolQuestion], Meta(min_length=1)]
    images: list[ImageBlock] | None = None


class ClassifyArguments(Struct, forbid_unknown_fields=True):
    """The arguments of `models.classify`."""

    model: _ModelName
    context: _ClassifyContext


class _ImageContext(Struct, forbid_unknown_fields=True):
    input: Annotated[list[TextBlock | ImageBlock], Meta(min_length=1)]


class _ImageOptions(Struct, forbid_unknown_fields=True, rename="camel"):
    aspect_ratio: Text | None = None
    size: Text | None = None


class GenerateImagesArguments(Struct, forbid_unknown_fields=True):
    """The arguments of `models.generateImages`."""

    model: _ModelName
    context: _ImageContext
    options: _ImageOptions | None = None


class _ChoiceAnswer(Struct, tag="choice"):
    choice: str
    probabilities: dict[str, Probability]
    confidence: Probability


class _ScoreAnswer(Struct, tag="score"):
    score: Annotated[float, Meta(ge=0)]
    confidence: Probability


class _BoolAnswer(Struct, tag="bool"):
    probability: Probability


_ANSWERS: dict[str, type[_ChoiceAnswer | _ScoreAnswer | _BoolAnswer]] = {
    "choice": _ChoiceAnswer,
    "score": _ScoreAnswer,
    "bool": _BoolAnswer,
}


class Malformed(ToolError):
    """A provider's answer does not have the shape that it should."""

    def __init__(self, cause: object) -> None:
        super().__init__(f"The answer is malformed: {cause}")


def checked_answers(given: Any, questions: Mapping[str, Any]) -> dict[str, Any]:
    """Give a classifier's answers as plain JSON. Raise `Malformed` unless each question has one that fits it."""
    answers = {}
    for name, question in questions.items():
        if not isinstance(given, Mapping) or name not in given:
            raise Malformed(f"question {name!r} is not answered")
        try:
            answer = msgspec.convert(given[name], _ANSWERS[question["type"]])
        except msgspec.ValidationError as error:
            raise Malformed(f"question {name!r}: {error}") from None
        if isinstance(answer, _ChoiceAnswer) and answer.choice not in question["criteria"]:
            raise Malformed(f"question {name!r} has no choice {answer.choice!r}")
        if isinstance(answer, _ScoreAnswer) and answer.score > len(question["criteria"]) - 1:
            raise Malformed(f"question {name!r} has no level {answer.score:g}")
        answers[name] = msgspec.to_builtins(answer)
    return answers


def checked_output(given: Any) -> Any:
    """Give an image model's blocks as plain JSON. Raise `ToolError` if none is an image."""
    blocks = msgspec.convert(given, list[TextBlock | ImageBlock])
    if not any(isinstance(block, ImageBlock) for block in blocks):
        words = " ".join(block.text for block in blocks if isinstance(block, TextBlock))
        raise ToolError(f"The model made no image{f': {words}' if words else ''}")
    return msgspec.to_builtins(blocks)
