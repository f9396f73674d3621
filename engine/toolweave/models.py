"""Classifier and image models for scripts. Pass providers as `Engine(models=[...])`."""

from toolweave_bridge.models.pricing import Price
from toolweave_bridge.models.provider import Model, ModelRequest, Provider
from toolweave_bridge.models.providers.llama_cpp import LlamaCpp
from toolweave_bridge.models.providers.openai_decisions import OpenAIDecisions
from toolweave_bridge.models.providers.openrouter import OpenRouter
from toolweave_bridge.models.providers.system_one import SystemOne

__all__ = ["LlamaCpp", "Model", "ModelRequest", "OpenAIDecisions", "OpenRouter", "Price", "Provider", "SystemOne"]
