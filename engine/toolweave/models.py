"""Classifier and image models for scripts. Pass providers as `Engine(models=[...])`."""

from toolweave_bridge.models.pricing import Price
from toolweave_bridge.models.provider import Model, ModelRequest, Provider
from toolweave_bridge.models.services.llama_cpp import LlamaCpp
from toolweave_bridge.models.services.openai_decisions import OpenAIDecisions
from toolweave_bridge.models.services.openrouter import OpenRouter
from toolweave_bridge.models.services.system_one import SystemOne

__all__ = ["LlamaCpp", "Model", "ModelRequest", "OpenAIDecisions", "OpenRouter", "Price", "Provider", "SystemOne"]
