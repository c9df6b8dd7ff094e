"""What hosts send. protocol.md describes it; the Node client's types are generated from it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

RequestId = str | int
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Role = Literal["system", "developer", "user", "assistant", "tool", "function"]
# A tool in OpenAI's shape, or its bare `function` member. Templates print it as given.
Tool = dict[str, Any]


class TextPart(Struct, tag="text", tag_field="type"):
    text: str


class ImagePart(Struct, tag="image", tag_field="type"):
    """Stands for the next entry of the request's `images`."""


class ToolResultPart(Struct, tag="tool_result", tag_field="type"):
    """A tool's result inside a user message, as Anthropic's API has it."""

    tool_use_id: str | None = None
    content: str | list[TextPart | ImagePart] = ""
    is_error: bool = False


Part = TextPart | ImagePart | ToolResultPart


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] = {}


class MessageToolCall(Struct):
    function: FunctionCall
    id: str | None = None
    type: Literal["function"] = "function"


class Message(Struct):
    role: Role
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class NestedSchema(Struct):
    schema: dict[str, Any] | bool


class JsonSchemaFormat(Struct, tag="json_schema", tag_field="type"):
    schema: dict[str, Any] | bool | None = None
    json_schema: NestedSchema | None = None


class JsonObjectFormat(Struct, tag="json_object", tag_field="type"):
    pass


class RegexFormat(Struct, tag="regex", tag_field="type"):
    pattern: str


class LarkFormat(Struct, tag="lark", tag_field="type"):
    grammar: str


class TextFormat(Struct, tag="text", tag_field="type"):
    pass


ResponseFormat = JsonSchemaFormat | JsonObjectFormat | RegexFormat | LarkFormat | TextFormat


class FunctionName(Struct):
    name: str


class NamedTool(Struct):
    function: FunctionName
    type: Literal["function"] = "function"


class Options(Struct):
    """None stands for a default that depends on the model or on the form of the reply."""

    max_tokens: Positive | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Count | None = None
    min_p: Fraction | None = None
    repetition_penalty: Annotated[float, Meta(ge=0, le=100)] = 0.0
    repetition_context_size: Count = 20
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: str | list[str] = []
    logprobs: Count | None = None
    prompt_logprobs: Count | None = None
    response_format: ResponseFormat | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool | None = None
    verbatim: bool = False
    stream_tool_calls: bool = False
    overflow: Literal["error", "drop_oldest"] = "error"
    max_reasoning_tokens: Count | None = None
    template_args: dict[str, Any] = {}
    num_beams: Positive = 1
    n: Positive = 1
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] = 0.7
    early_stopping: bool = True
    speculate: bool = True
    primer: str = ""
    trust_remote_code: bool = False


class Request(Struct, tag_field="method", kw_only=True):
    id: RequestId | None = None


class PromptRequest(Request, kw_only=True):
    """The fields that shape a prompt."""

    tools: list[Tool] = []
    reasoning_effort: str | None = None
    primer: str = ""
    options: Options = field(default_factory=Options)
    images: list[str] = []
    max_image_size: Count = field(default=768, name="maxImageSize")


class ConversationRequest(PromptRequest, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]


class FormatTest(ConversationRequest, tag="format_test", kw_only=True):
    pass


class Render(ConversationRequest, tag="render", kw_only=True):
    pass


class Tokenize(PromptRequest, tag="tokenize", kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    text: str | None = None


class CachePrefill(ConversationRequest, tag="cache_prefill", kw_only=True):
    cache_path: str | None = None
    base_cache_path: str | None = None
    trim_to_tokens: Count | None = None
    prefix_offsets: list[Count] | None = None
    prefix_hashes: list[str] | None = None


class Chat(ConversationRequest, tag="chat", kw_only=True):
    cache_path: str | None = None
    cache_trim_tokens: Count | None = None


class Generate(PromptRequest, tag="generate", kw_only=True):
    prompt: str | list[int]
    suffix: str | None = None
    cache_path: str | None = None
    cache_trim_tokens: Count | None = None


class Completion(Generate, tag="completion", kw_only=True):
    pass


class Score(PromptRequest, tag="score", kw_only=True):
    prompt: str | list[int] | None = None
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    continuations: list[str | list[int]]


class Embed(Request, tag="embed", kw_only=True):
    input: str | list[str]
    prompt_name: str | None = None
    dimensions: Positive | None = None
    truncate: bool = False


class Rerank(Request, tag="rerank", kw_only=True):
    query: str
    documents: list[str]
    truncate: bool = False


class Capabilities(Request, tag="capabilities", kw_only=True):
    pass


class Ready(Request, tag="ready", kw_only=True):
    pass


class Stats(Request, tag="stats", kw_only=True):
    pass


class Cancel(Request, tag="cancel", kw_only=True):
    pass


METHODS: dict[str, type[Request]] = {
    str(kind.__struct_config__.tag): kind
    for kind in (
        Capabilities,
        Ready,
        Chat,
        Completion,
        Generate,
        Render,
        FormatTest,
        Tokenize,
        CachePrefill,
        Score,
        Embed,
        Rerank,
        Stats,
        Cancel,
    )
}
