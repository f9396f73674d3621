"""A small agent loop around the engine. It needs the `agent` extra."""

from toolweave._agent.agent import Agent
from toolweave._agent.chat import ChatModel
from toolweave._agent.hooks import AgentHooks, AgentResult, Turn
from toolweave._agent.routing import Route, Router

__all__ = ["Agent", "AgentHooks", "AgentResult", "ChatModel", "Route", "Router", "Turn"]
