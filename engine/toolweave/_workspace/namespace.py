"""The namespace of the workspace tools, which can be imported where the tools themselves cannot."""

from toolweave_bridge.tools.tool import Namespace

NAMESPACE = Namespace("workspace", "The files of one folder. Paths are relative to it.")
