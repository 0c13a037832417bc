"""The speed table as data: what each row runs, and what it must reach on an H200."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

K = 1024
H100_DECODE = 0.8
MATRIX_TFLOPS = 800  # of PyTorch's BF16 product of 8,192 cubed, on an H200


class Work:
    unit: ClassVar[str] = "tok/s"
    on_h100: ClassVar[float] = 1  # of the H200's target
    on_any_card: ClassVar[bool] = False  # whether the target holds beyond those two
    less_is_better: ClassVar[bool] = False
    is_steady: ClassVar[bool] = True  # enough that a few percent against a baseline mean something


@dataclass(frozen=True)
class Decode(Work):
    streams: int
    context: int = K
    tokens: int = 128
    on_h100 = H100_DECODE

    def __str__(self) -> str:
        return f"{self.streams} stream{'s' * (self.streams > 1)} after {self.context:,}"


@dataclass(frozen=True)
class DecodeBandwidth(Decode):
    """As a share of the card's own read bandwidth, so an H100 gets no allowance."""

    unit = "% read"
    on_h100 = 1


@dataclass(frozen=True)
class RankShare(Decode):
    """The first rank's steps, without the others. Its group has the flags for that."""

    def __str__(self) -> str:
        return f"1 of 2 ranks, {super().__str__()}"


@dataclass(frozen=True)
class DraftStep(Decode):
    """Random weights accept nothing, so this is only the cost. Its group has the flags."""

    unit = "ms"
    less_is_better = True

    def __str__(self) -> str:
        return "1 stream, a step with 3 drafts"


@dataclass(frozen=True)
class Prefill(Work):
    tokens: int

    def __str__(self) -> str:
        return f"prefill of {self.tokens:,}"


@dataclass(frozen=True)
class Attention:
    """Some layers, and the rows that each of their tokens reads."""

    layers: int
    channels: int  # of a row's keys and values, times the query heads
    most_rows: int | None = None
    pooling: int = 1  # positions in a row

    def operations(self, tokens: int) -> int:
        rows = (min(seen // self.pooling, self.most_rows or seen) for seen in range(1, tokens + 1))
        return 2 * self.layers * self.channels * sum(rows)


@dataclass(frozen=True)
class PrefillRate(Prefill):
    """Counts twice the active parameters a token, without the two tables, and attention."""

    attention: tuple[Attention, ...]
    unit = "TFLOP/s"


@dataclass(frozen=True)
class HttpStream(Work):
    """Times the same positions as Decode does."""

    context: int = K
    tokens: int = 128
    top_p: float = 0.95

    def __str__(self) -> str:
        return f"HTTP, 1 stream, top_p {self.top_p}"


@dataclass(frozen=True)
class HttpLoad(Work):
    """Output tokens over the time from the first request to the last token."""

    streams: int
    prompt: int
    tokens: int
    on_h100 = H100_DECODE

    def __str__(self) -> str:
        return f"HTTP, {self.streams} x {self.prompt:,} in, {self.tokens:,} out"


@dataclass(frozen=True)
class SameBits(Work):
    """A seeded request for each prompt length: one at a time, then with the other slots full."""

    prompts: tuple[int, ...]
    tokens: int
    streams: int
    crowd_prompt: int
    unit = "% same"
    on_any_card = True

    def __str__(self) -> str:
        return f"alone and among {self.streams - 1} others"


@dataclass(frozen=True)
class Memory(Work):
    """The longest prompt, with all other slots decoding. The figure is the card's peak use."""

    crowd_prompt: int
    tokens: int
    unit = "% used"
    on_any_card = True
    less_is_better = True

    def __str__(self) -> str:
        return "all slots, longest prompt"


@dataclass(frozen=True)
class Start(Work):
    """From starting the process to the first token, with safetensors files in the page cache."""

    prompt: int = K
    unit = "s"
    less_is_better = True

    def __str__(self) -> str:
        return "from files to first token"


@dataclass(frozen=True)
class Agents(Work):
    """`nybble bench --agents`. Each subclass takes one figure from it."""

    count: int = 8
    context: int = 110 * K
    long_prompt: int = 229 * K
    on_any_card = True


class TurnsRestored(Agents):
    unit = "% hit"

    def __str__(self) -> str:
        return f"turns of {self.count} agents at {self.context:,}"


class RestoreRate(Agents):
    unit = "% copy"

    def __str__(self) -> str:
        return "restores, against a pinned copy"


class ShareError(Agents):
    unit = "off"
    less_is_better = True
    is_steady = False

    def __str__(self) -> str:
        return "prefill share, from its setting"


@dataclass(frozen=True)
class HttpGap(Work):
    """The longest that a client waits for its next token, while a long prompt is read."""

    streams: int = 2
    context: int = 110 * K
    long_prompt: int = 229 * K
    tokens: int = 14 * K  # the most of a stream: with more, they could fill a pool of 480K
    unit = "ms"
    less_is_better = True
    is_steady = False

    def __str__(self) -> str:
        return f"HTTP, longest gap beside {self.long_prompt:,}"


@dataclass(frozen=True)
class Screenshot(Work):
    """What a new image adds to a chat's time to the first token, from its upload on."""

    width: int = 1920
    height: int = 1080
    unit = "ms"
    less_is_better = True
    is_steady = False

    def __str__(self) -> str:
        return f"HTTP, an image of {self.width} x {self.height}"


@dataclass(frozen=True)
class Row:
    name: str
    work: Work
    target: float | None  # None if it is there for another to be a share of
    share_of: str | None = None  # an earlier row; the target is then a share of its figure


@dataclass(frozen=True)
class Shape:
    name: str  # of its folder
    gibibytes: int  # of the smallest card that can run it


@dataclass(frozen=True)
class Group:
    """Rows that share one load of a model. Those that decode in the engine share a context."""

    shape: Shape
    rows: list[Row]
    flags: tuple[str, ...] = ()
    once: bool = False  # its prompts take too long to repeat


MOE = Shape("moe-30b-a3b", 22)
HYBRID = Shape("hybrid-35b-a3b", 28)
HYBRID_AGENTS = Shape(HYBRID.name, 40)  # with the pool below
HYBRID_VISION = Shape("hybrid-35b-a3b-vision", 30)
FLASH = Shape("flash-next-125b", 90)
GPT_OSS = Shape("gpt-oss-120b", 72)
MIMO = Shape("mimo-flash-36-layers", 135)
GLM = Shape("glm-flash-32-layers", 135)
DEEPSEEK = Shape("deepseek-flash-36-layers", 135)


def twins(shape: Shape, rows: list[Row], suffix: str, share: float, *flags: str) -> Group:
    """The same work with other flags. It must reach a share of the rows' own figures."""
    others = [Row(f"{row.name}-{suffix}", row.work, share, share_of=row.name) for row in rows]
    return Group(shape, others, flags)


def portable(shape: Shape, *rows: Row) -> Group:
    """With mma.sync alone."""
    return twins(shape, list(rows), "portable", 0.6, "--portable-kernels")


def stored_as(algorithm: str, **settings: str) -> tuple[str, str]:
    """The flag that gives dummy weights another format."""
    changes = {"quantization_config": {"quant_algo": algorithm, **settings}}
    return "--hf-overrides", json.dumps(changes)


def compressed(group: Group, algorithm: str) -> Group:
    flags = stored_as(algorithm, weight_scale_encoding="csf")
    return twins(group.shape, group.rows, "csf", 0.97, *flags)


def family(name: str, shape: Shape, bandwidth: float, *attention: Attention) -> Group:
    rows = [
        Row(f"{name}-1", DecodeBandwidth(1), bandwidth),
        Row(f"{name}-8k", PrefillRate(8 * K, attention), 0.3 * MATRIX_TFLOPS),
    ]
    return Group(shape, rows, NEARLY_FULL)


def sparse(name: str, shape: Shape) -> list[Group]:
    """A long context slows one stream only a little."""
    near = Row(f"{name}-1-4k", Decode(1, 4 * K), None)
    far = Row(f"{name}-1-128k", Decode(1, 128 * K), 0.8, share_of=near.name)
    return [Group(shape, [row], NEARLY_FULL, once=True) for row in (near, far)]


NEARLY_FULL = ("--gpu-memory-utilization", "0.97", "--max-num-seqs", "8")
MOE_DECODE = [
    Row("moe-1", Decode(1), 650),
    Row("moe-8", Decode(8), 1_900),
    Row("moe-32", Decode(32), 3_900),
]
MOE_PREFILL = [Row("moe-8k", Prefill(8 * K), 40_000), Row("moe-32k", Prefill(32 * K), 22_000)]
MOE_LONGER = Row("moe-1-512", Decode(1, tokens=512), None)  # long enough for drafts to adapt
MOE_DFLASH = Path(__file__).resolve().parent / "drafters" / "moe-30b-a3b-dflash"
NVFP4 = Group(MOE, [*MOE_DECODE, MOE_PREFILL[0]])
MXFP4 = twins(MOE, NVFP4.rows, "mxfp4", 1, *stored_as("MXFP4"))
HYBRID_PREFILL = Row("hybrid-32k", Prefill(32 * K), 45_000)
FLASH_PREFILL = Row("flash-32k", Prefill(32 * K), 18_000)
FLASH_RANK = Row("flash-1-rank", RankShare(1), 1 / 0.65, share_of="flash-1")
FLASH_IN_VAIN = Row("flash-1-in-vain", Decode(1, tokens=512), 0.95, share_of="flash-1")
MTP_PINNED = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}
HTTP = [
    Row("http-1", HttpStream(), 0.95, share_of="moe-1"),
    Row("http-256", HttpLoad(streams=256, prompt=1_000, tokens=1_000), 9_000),
    Row("same-bits", SameBits((1, 77, K, 9_000), tokens=48, streams=256, crowd_prompt=100), 100),
]
MEMORY_PERCENT = 97
MEMORY = Row("memory", Memory(crowd_prompt=100, tokens=8), MEMORY_PERCENT)
AGENTS = [
    Row("agents-turns", TurnsRestored(), 100),
    Row("agents-restore", RestoreRate(), 60),
    Row("agents-share", ShareError(), 0.05),
]
# A pool of 480K tokens, and RAM for all eight conversations and the long prompt.
AGENTS_FLAGS = ("--kv-cache-memory-bytes", "9600M", "--cache-ram", "32G", "--max-num-seqs", "16")

TABLE = [
    Group(MOE, MOE_DECODE + MOE_PREFILL),
    portable(MOE, *MOE_PREFILL),
    compressed(NVFP4, "NVFP4"),
    MXFP4,
    compressed(MXFP4, "MXFP4"),
    Group(MOE, [MOE_LONGER]),
    twins(MOE, [MOE_LONGER], "in-vain", 0.95, "-sc.model", str(MOE_DFLASH)),
    Group(MOE, HTTP),
    Group(MOE, [MEMORY], flags=("--gpu-memory-utilization", str(MEMORY_PERCENT / 100))),
    Group(HYBRID, [Row("hybrid-1", Decode(1), 460), HYBRID_PREFILL]),
    portable(HYBRID, HYBRID_PREFILL),
    Group(HYBRID, [Row("hybrid-8-110k", DecodeBandwidth(8, 110 * K), 60)], once=True),
    Group(HYBRID_AGENTS, AGENTS, flags=AGENTS_FLAGS),
    Group(HYBRID_AGENTS, [Row("agents-gap", HttpGap(), 100)], flags=AGENTS_FLAGS),
    Group(HYBRID_VISION, [Row("image", Screenshot(), 250)]),
    Group(FLASH, [Row("flash-1", Decode(1), 230), FLASH_PREFILL]),
    portable(FLASH, FLASH_PREFILL),
    Group(FLASH, [Row("flash-1-drafts", DraftStep(1), 7)], flags=("-sc", json.dumps(MTP_PINNED))),
    Group(FLASH, [FLASH_IN_VAIN], flags=("-sc.method", "mtp")),
    Group(FLASH, [FLASH_RANK], flags=("-tp", "2", "--rank-alone")),
    Group(FLASH, [Row("flash-1-128k", Decode(1, 128 * K), 185)], once=True),
    family("gpt-oss", GPT_OSS, 50, Attention(18, 64 * 128), Attention(18, 64 * 128, 128)),
    family("mimo", MIMO, 45, Attention(7, 64 * 320), Attention(29, 64 * 320, 128)),
    family("glm", GLM, 45, Attention(8, 64 * 1024, 2048)),
    *sparse("glm", GLM),
    family(
        "deepseek",
        DEEPSEEK,
        45,
        Attention(36, 64 * 1024, 128),
        Attention(17, 64 * 1024, 512, pooling=4),
        Attention(17, 64 * 1024, pooling=128),
    ),
    *sparse("deepseek", DEEPSEEK),
    # Last, so that the disk's writing of its files disturbs no other row.
    Group(MOE, [Row("start", Start(), 8)]),
]
