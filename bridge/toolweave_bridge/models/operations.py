"""The host's models as two tools, so that they pass through the pipeline as any call does."""

from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from functools import partial
from typing import Any, Literal

import msgspec

from toolweave_bridge.charges import as_decimal
from toolweave_bridge.errors import UsageError, describe
from toolweave_bridge.models import CLASSIFY, GENERATE_IMAGES, schemas
from toolweave_bridge.models.pricing import NotBilled, TokenCounts, cost_of
from toolweave_bridge.models.provider import Model, ModelRequest, Provider, UsageMeter
from toolweave_bridge.models.transport import Transport
from toolweave_bridge.tools.context import Context
from toolweave_bridge.tools.tool import ConcurrencyLimit, PythonBackend, Spent, Tool
from toolweave_bridge.tools.validation import InvalidArguments, Validator
from toolweave_bridge.values.encoding import encode

_OperationKind = Literal["classifier", "image"]

_OPERATIONS: dict[_OperationKind, str] = {"classifier": CLASSIFY, "image": GENERATE_IMAGES}
_ARGUMENT_SCHEMAS = {"classifier": schemas.ClassifyArguments, "image": schemas.GenerateImagesArguments}
_SIGNATURES = {
    "classifier": '(model, {state: {...}, questions: {id: {type: "choice"|"score"|"bool", instructions, criteria}}})',
    "image": '(model, {input: [{type: "text", text}]}, {aspectRatio?, size?})',
}
# For the estimate that is charged before a call. Both lean high, since the difference is given back.
_BYTES_PER_TOKEN, _TOKENS_PER_IMAGE = 3, 4200
_MAX_ERROR_CHARACTERS = 1000


class _OperationValidator(Validator):
    """Checks with a function. The schemas have no recursion and no integers, and stop at their first fault."""

    def __init__(self, check: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        self._check = check

    async def validate(self, arguments: dict[str, Any], *, is_large: bool) -> dict[str, Any]:
        return self._check(arguments)

    async def refuse_rounded(self, arguments: dict[str, Any], *, is_large: bool) -> None:
        return


class ModelBackend(PythonBackend):
    """Runs a model operation. Its cost is known only afterwards, and a failure is a result."""

    kind = "model"
    errors_are_results = uses_tokens = True
    slot_limit = ConcurrencyLimit("models", 4)

    def __init__(self, tool: Tool, validator: Validator, estimate: Callable[[Mapping[str, Any]], Decimal]) -> None:
        super().__init__(tool, validator)
        self._estimate = estimate

    def estimate_cost(self, arguments: Mapping[str, Any]) -> Decimal:
        return self._estimate(arguments)

    @property
    def must_finish(self) -> bool:
        # It is paid for either way.
        return True

    def spent_on(self, result: Any) -> Spent | None:
        if not (usage := result.get("usage")):
            return None
        return Spent(usage["totalTokens"] - usage["output"], usage["output"], as_decimal(usage["cost"]["total"]))

    def error_in(self, result: Any) -> str | None:
        message: str | None = result.get("errorMessage")
        return message


class ModelOperations:
    """An engine's models, and the `tools` through which scripts use them."""

    def __init__(self, providers: Iterable[Provider]) -> None:
        self.transport = Transport()
        self._models: dict[tuple[str, str, str], tuple[Provider, Model]] = {}
        for provider in providers:
            if not isinstance(provider, Provider):
                raise UsageError(f"`models` takes a list of providers from toolweave.models, not {provider!r}")
            for model in provider.models:
                if (key := (model.type, provider.name, model.id)) in self._models:
                    raise UsageError(f"Two {model.type} models are named {provider.name}/{model.id}")
                self._models[key] = provider, model
        self.tools = {name: self._tool_for(kind) for kind, name in _OPERATIONS.items()}

    def _tool_for(self, kind: _OperationKind) -> Tool:
        validator = _OperationValidator(partial(self._validate, kind))
        estimate = partial(self._estimate, kind)
        return Tool(
            name=_OPERATIONS[kind],
            handler=partial(self._run_operation, kind),
            read_only=True,
            _make_backend=partial(ModelBackend, validator=validator, estimate=estimate),
        )

    def describe_models(self, kind: str, *, available: bool) -> list[dict[str, Any]]:
        """Describe the models of a kind. With `available`, leave out those whose provider cannot be used now."""
        return [
            _describe_model(provider, model)
            for provider, model in self._models.values()
            if model.type == kind and not (available and provider.problem)
        ]

    def _find(self, kind: str, named: Mapping[str, str]) -> tuple[Provider, Model] | None:
        return self._models.get((kind, named["provider"], named["id"]))

    def _validate(self, kind: _OperationKind, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            msgspec.convert(arguments, _ARGUMENT_SCHEMAS[kind])
        except msgspec.ValidationError as error:
            raise InvalidArguments(f"{str(error)[:300]}. Use {_OPERATIONS[kind]}{_SIGNATURES[kind]}") from None
        named = arguments["model"]
        if not (found := self._find(kind, named)):
            if self._find("chat", named):
                raise InvalidArguments("scripts cannot run chat models")
            known = ", ".join(f"{provider}/{model}" for of, provider, model in self._models if of == kind)
            wanted = f"{named['provider']}/{named['id']}"[:200]
            raise InvalidArguments(f"there is no {kind} model {wanted}. There are: {known[:1000] or 'none'}")
        return {"options": None, **arguments, "model": {"provider": found[0].name, "id": found[1].id}}

    def _estimate(self, kind: _OperationKind, arguments: Mapping[str, Any]) -> Decimal:
        """Estimate what a call will cost, from the size of its text and the number of its images."""
        _, model = self._models[kind, arguments["model"]["provider"], arguments["model"]["id"]]
        context = arguments["context"]
        images = _images_in(context)
        text_bytes = len(encode(context)) - sum(len(image["data"]) for image in images)
        output_tokens = _TOKENS_PER_IMAGE if kind == "image" else 0
        input_tokens = text_bytes // _BYTES_PER_TOKEN + _TOKENS_PER_IMAGE * len(images)
        return cost_of(TokenCounts(input=input_tokens, output=output_tokens, image_output=output_tokens), model.price)

    async def _run_operation(
        self, kind: _OperationKind, model: Mapping[str, str], context: dict[str, Any], options: Any, ctx: Context
    ) -> dict[str, Any]:
        """Ask the provider, and give the result that a script gets. A failure is a result too."""
        provider, entry = self._models[kind, model["provider"], model["id"]]
        meter = UsageMeter(self.transport)
        request = ModelRequest(
            model=entry, context=context, options=options or {}, principal=ctx.principal, _meter=meter
        )
        result: dict[str, Any] = {"provider": provider.name, "model": entry.id, "stopReason": "stop"}
        result |= {"answers": {}} if kind == "classifier" else {"output": []}
        try:
            result |= await _ask_provider(provider, request)
        except Exception as error:
            if isinstance(error, NotBilled) and not meter.tokens:
                # Reporting no usage gives the estimate back.
                request.report()
            problem = describe(schemas.Malformed(error) if isinstance(error, msgspec.DecodeError) else error)
            message = f"{provider.name}/{entry.id}: {problem}"
            result |= {"stopReason": "error", "errorMessage": message[:_MAX_ERROR_CHARACTERS]}
        if meter.tokens:
            result["usage"] = meter.tokens.as_usage(meter.cost)
        if request.response_id:
            result["responseId"] = request.response_id
        return result


async def _ask_provider(provider: Provider, request: ModelRequest) -> dict[str, Any]:
    """Send a request to its provider, and check the answer."""
    if problem := provider.problem:
        raise NotBilled(problem)
    if _images_in(request.context) and not request.model.takes_images:
        raise NotBilled("It takes no images")
    if request.model.type == "image":
        return {"output": schemas.checked_output(await provider.generate_images(request))}
    return {"answers": schemas.checked_answers(await provider.classify(request), request.context["questions"])}


def _images_in(context: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return context.get("images") or [block for block in context.get("input", ()) if block["type"] == "image"]


def _describe_model(provider: Provider, model: Model) -> dict[str, Any]:
    """Describe a model as a script sees it."""
    info = {
        "type": model.type,
        "provider": provider.name,
        "id": model.id,
        "name": model.name or model.id,
        "api": model.api or provider.name,
        "input": ["text", "image"] if model.takes_images else ["text"],
        "cost": {"input": model.price.input, "output": model.price.output},
    }
    return info | ({"contextWindow": model.context_window} if model.context_window else {})
