"""Where configuration, credentials and logs are kept."""

from pathlib import Path

from toolweave_system.paths import user_folders

PROJECT_FILE = Path(".toolweave", "mcp.json")


def global_file() -> Path:
    return user_folders.user_config_path / "mcp.json"


def trust_folder() -> Path:
    return global_file().with_name("trusted")


def credentials_folder() -> Path:
    return user_folders.user_data_path / "credentials"


def log_file() -> Path:
    return user_folders.user_log_path / "mcp.log"


def private_paths() -> list[Path]:
    """List the paths that workspace tools must not touch."""
    return [global_file().parent, global_file(), credentials_folder(), log_file().parent, PROJECT_FILE.parent]
