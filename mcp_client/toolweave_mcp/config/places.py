"""Where configuration, credentials and logs are kept."""

from pathlib import Path

import platformdirs

PROJECT_FILE = Path(".toolweave", "mcp.json")


def global_file() -> Path:
    return platformdirs.user_config_path("toolweave") / "mcp.json"


def trust_folder() -> Path:
    return global_file().with_name("trusted")


def credentials_folder() -> Path:
    return platformdirs.user_data_path("toolweave") / "credentials"


def log_file() -> Path:
    return platformdirs.user_log_path("toolweave") / "mcp.log"


def private_paths() -> list[Path]:
    """List the paths that workspace tools must not touch."""
    return [global_file().parent, global_file(), credentials_folder(), log_file().parent, PROJECT_FILE.parent]
