"""When two greedy replies count as the same."""

from safetensors import safe_open

from mlx_driver.commands.verify.outcome import Failure, require
from mlx_driver.commands.verify.replies import Reply
from mlx_driver.utils.hub.checkpoint import Checkpoint
from mlx_driver.utils.settings import Settings

# In nats. A bfloat16 logit between 16 and 32 moves in steps of 0.125, so this is two steps.
NARROW_TOLERANCE = 0.25


def default_tolerance(checkpoint: Checkpoint, settings: Settings) -> float:
    """0 when everything is computed and kept in float32."""
    kinds = set()
    for path in checkpoint.weight_files:
        with safe_open(path, "numpy") as file:
            kinds |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    quantised = (
        settings.kv_bits or kinds & {"U32", "F8_E4M3"} or "quantization" in checkpoint.config
    )
    wide = settings.dtype == "float32" if settings.dtype else not kinds & {"F16", "BF16"}
    return 0.0 if wide and not quantised else NARROW_TOLERANCE


def _parts_at_a_tie(expected: Reply, actual: Reply, tolerance: float) -> bool:
    """False if the two are equal. Any difference but a near tie is a Failure."""
    for at, (want, got) in enumerate(zip(expected.logprobs, actual.logprobs, strict=False)):
        if want.id == got.id:
            continue
        # It is not enough that there was a tie: the token chosen must have been part of it.
        gap = next((want.logprob - x.logprob for x in want.top if x.id == got.id), None)
        if tolerance and gap is not None and gap <= tolerance:
            return True
        behind = "far behind" if gap is None else f"{gap:.3g} behind"
        raise Failure(f"token {at + 1} is {got.text!r}, not {want.text!r} (it was {behind})")
    counts = len(actual.tokens), len(expected.tokens)
    require(counts[0] == counts[1], "{} tokens in place of {}".format(*counts))
    require(actual.text == expected.text, f"the same tokens read {actual.text!r:.80}")
    return False


def compare(expected: list[Reply], actual: list[Reply], tolerance: float) -> str:
    pairs = zip(expected, actual, strict=True)
    ties = sum(_parts_at_a_tie(want, got, tolerance) for want, got in pairs)
    equal = f"{len(actual) - ties} of {len(actual)} replies equal"
    return f"{equal}, {ties} up to a near tie" if ties else equal
