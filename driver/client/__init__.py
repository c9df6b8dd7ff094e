"""The Python client. It starts the driver as a child process, and never imports MLX itself."""

from mlx_driver.client.async_model import AsyncModel, load_async
from mlx_driver.client.errors import DriverError, ErrorCode
from mlx_driver.client.messages import Conversation, Image, Message
from mlx_driver.client.model import Model, load
from mlx_driver.client.options import GenerateOptions, LoadOptions
from mlx_driver.client.results import Content, Result, ToolCall, ToolRun, Usage
from mlx_driver.client.streams import AsyncStream, Stream
from mlx_driver.client.tools import Tool
from mlx_driver.utils.protocol import events
from mlx_driver.utils.protocol.events import Progress
from mlx_driver.utils.protocol.results import EmbedResult, RerankResult, ScoreResult

__all__ = [
    "AsyncModel",
    "AsyncStream",
    "Content",
    "Conversation",
    "DriverError",
    "EmbedResult",
    "ErrorCode",
    "GenerateOptions",
    "Image",
    "LoadOptions",
    "Message",
    "Model",
    "Progress",
    "RerankResult",
    "Result",
    "ScoreResult",
    "Stream",
    "Tool",
    "ToolCall",
    "ToolRun",
    "Usage",
    "events",
    "load",
    "load_async",
]
