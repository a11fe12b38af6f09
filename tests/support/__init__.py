"""What the Python tests share. It needs only httpx, so that it also runs on a bare GPU host."""

from .paths import ROOT, TINY, shared_path
from .process import Glim, Server

__all__ = ["ROOT", "TINY", "Glim", "Server", "shared_path"]
