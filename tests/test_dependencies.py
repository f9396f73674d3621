"""What the source imports, pyproject.toml declares."""

import ast
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parent.parent
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = [ROOT / folder for folder in SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
# The modules that are not named after what installs them.
DISTRIBUTIONS = {
    "agents": "openai-agents",
    "dotenv": "python-dotenv",
    "linkify_it": "linkify-it-py",
    "opentelemetry": "opentelemetry-api",
    "PIL": "pillow",
    "pydantic_ai": "pydantic-ai-slim",
    "yaml": "pyyaml",
}
# The files and folders that may import what each extra installs.
EXTRAS = {
    "agent": ["toolweave/_agent", "toolweave/agent.py"],
    "langchain": ["toolweave/_langchain", "toolweave/langchain.py"],
    "openai-agents": ["toolweave/_openai_agents", "toolweave/openai_agents.py"],
    "postgres": ["toolweave/_storage/postgres"],
    "pydantic-ai": ["toolweave/_pydantic_ai", "toolweave/pydantic_ai.py"],
    "semantic": ["toolweave_bridge/search/semantic.py"],
    "temporal": ["toolweave/_cli/worker.py", "toolweave/_temporal", "toolweave/temporal.py"],
}


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def declared_for(path):
    extras = [extra for extra, places in EXTRAS.items() if any(map(path.is_relative_to, places))]
    project = SETTINGS["project"]
    lines = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    return {canonicalize_name(Requirement(line).name) for line in lines}


def test_every_third_party_import_is_declared():
    ours, undeclared = {package.name for package in PACKAGES}, []
    for package in PACKAGES:
        for file in package.rglob("*.py"):
            path = file.relative_to(package.parent)
            for module in set(imported_by(file)) - sys.stdlib_module_names - ours:
                if canonicalize_name(DISTRIBUTIONS.get(module, module)) not in declared_for(path):
                    undeclared.append(f"{path} imports {module}")
    assert undeclared == []
