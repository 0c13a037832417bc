"""The speed table's rows that need a server."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path

from card import used_mebibytes
from client import Body, Stream
from common import BenchError
from random_checkpoint import write_checkpoint
from server import Server
from speed_result import Result, Setup
from speed_rows import HttpGap, HttpLoad, HttpStream, Memory, SameBits, Start, Work

ROW_SECONDS = 600
UNTIMED_TOKENS = 4  # as in `nybble bench`: the prompt's own, and three steps
WARM_UP = (256, 16)  # tokens in and out, likewise
MEMORY_POLL_SECONDS = 0.1
MOST_STRANDED_MEBIBYTES = 100
NOT_FINITE = -9999  # the API's spelling of such a log-probability
COSTLY_SAMPLING: Body = {
    "logprobs": 20,
    "top_p": 0.95,
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.5,
    "presence_penalty": 0.5,
}


async def complete(server: Server, *bodies: Body) -> list[Stream]:
    streams = [Stream(body) for body in bodies]
    await asyncio.gather(*(stream.run(server.port) for stream in streams))
    return streams


@asynccontextmanager
async def crowd(
    server: Server, size: int, prompt: int, *, tokens: int = 0, fields: Body | None = None
) -> AsyncIterator[list[Stream]]:
    """So many streams decode from before the block begins until after it ends, or this fails.

    By default they may go on to the end of the context.
    """
    room = tokens or server.max_model_len - prompt
    streams = [Stream(server.request(prompt, room, **fields or {})) for _ in range(size)]

    async def hear_from_all() -> None:
        # A stream that fails sends one event and ends, so it takes a second to be sure.
        for _ in range(2):
            await asyncio.gather(*(stream.next_event() for stream in streams))
        for stream in streams:
            if stream.ended.is_set():
                stream.events()
                raise BenchError("a stream of the crowd ran out of context too early")

    await asyncio.gather(*(stream.send(server.port) for stream in streams))
    try:
        await hear_from_all()
        yield streams
        await hear_from_all()
    finally:
        for stream in streams:
            stream.cancel()
        await asyncio.gather(*(stream.ended.wait() for stream in streams))


def scored_tokens(stream: Stream) -> list[Body]:
    """Each token with its log-probabilities, which the server prints so that they parse exactly."""
    tokens = [choice["logprobs"] for choice in stream.choices()]
    if any(NOT_FINITE in token["token_logprobs"] for token in tokens):
        raise BenchError("a log-probability is not finite")
    return tokens


async def time_stream(server: Server, work: HttpStream, repeats: int) -> Result:
    rates = []
    for _ in range(repeats):
        body = server.request(work.context, UNTIMED_TOKENS + work.tokens, top_p=work.top_p)
        [stream] = await complete(server, body)
        times = stream.token_times()
        # Tokens that came in the same read as the last untimed one were made before the clock ran.
        began = times[UNTIMED_TOKENS - 1]
        if times[-1] == began:
            raise BenchError("the whole answer came at once")
        rates.append(sum(moment > began for moment in times) / (times[-1] - began))
    return Result(statistics.median(rates))


async def time_load(server: Server, work: HttpLoad) -> Result:
    streams = [Stream(server.request(work.prompt, work.tokens)) for _ in range(work.streams)]
    began, cpu_began = time.perf_counter(), time.process_time()
    await asyncio.gather(*(stream.run(server.port) for stream in streams))
    cpu_seconds = time.process_time() - cpu_began
    times = [stream.token_times() for stream in streams]
    seconds = max(moments[-1] for moments in times) - began
    notes = [
        f"{seconds:.1f} s, all prompts read by {max(moments[0] for moments in times) - began:.1f}",
        f"client {cpu_seconds / seconds:.0%} busy",
    ]
    if server.logged("preempt"):
        notes.append("the pool was full, and requests were preempted")
    return Result(sum(map(len, times)) / seconds, notes)


def gaps_during(times: list[float], began: float, ended: float) -> list[float]:
    """With the two that reach over its ends."""
    return [late - early for early, late in pairwise(times) if late > began and early < ended]


async def time_gaps(server: Server, work: HttpGap) -> Result:
    # Made first, as encoding it would stall this client's own reading.
    long = Stream(server.request(work.long_prompt, 1))
    async with crowd(server, work.streams, work.context, tokens=work.tokens) as streams:
        began = time.perf_counter()
        await long.run(server.port)
    [ended] = long.token_times()
    gaps = [gap for stream in streams for gap in gaps_during(stream.event_times(), began, ended)]
    notes = [
        f"read in {ended - began:.1f} s, beside {len(gaps):,} tokens of {work.streams} streams"
    ]
    notes.append(f"the 20th longest is {1e3 * min(sorted(gaps)[-20:]):.0f} ms")
    if server.logged("preempt"):
        notes.append("the pool was full, and requests were preempted")
    return Result(1e3 * max(gaps), notes)


async def compare_bits(server: Server, work: SameBits) -> Result:
    if server.max_num_seqs < work.streams or server.max_model_len < max(work.prompts) + work.tokens:
        return Result.skip("the server has too few slots, or too short a context")
    bodies = [server.request(n, work.tokens, logprobs=5, top_p=0.95) for n in work.prompts]
    alone = [(await complete(server, body | {"cache_salt": "alone"}))[0] for body in bodies]
    async with crowd(server, work.streams - len(bodies), work.crowd_prompt):
        among = await complete(server, *(body | {"cache_salt": "among"} for body in bodies))

    notes = []
    for length, first, second in zip(work.prompts, alone, among, strict=True):
        same = [a == b for a, b in zip(scored_tokens(first), scored_tokens(second), strict=True)]
        if not all(same):
            notes.append(f"after a prompt of {length:,}, token {same.index(False)} differs")
    share = 1 - len(notes) / len(bodies)
    return Result(100 * share, notes or [f"{len(bodies)} answers of {work.tokens} tokens"])


async def fill_slots(server: Server, work: Memory) -> None:
    longest = server.request(server.max_model_len - work.tokens, work.tokens, **COSTLY_SAMPLING)
    async with crowd(server, server.max_num_seqs - 1, work.crowd_prompt, fields=COSTLY_SAMPLING):
        [stream] = await complete(server, longest)
    scored_tokens(stream)


async def watch_memory(server: Server, work: Memory, total: int) -> Result:
    ready = peak = used_mebibytes()
    filling = asyncio.create_task(fill_slots(server, work))
    finished = False
    while not finished:
        finished = bool((await asyncio.wait([filling], timeout=MEMORY_POLL_SECONDS))[0])
        peak = max(peak, await asyncio.to_thread(used_mebibytes))
    filling.result()
    notes = [
        f"{ready:,} MiB when ready, {peak:,} at the peak, of {total:,}",
        f"{server.max_num_seqs} slots, {server.max_model_len:,} tokens",
    ]
    return Result(100 * peak / total, notes)


async def measure_row(server: Server, work: Work, setup: Setup) -> Result:
    if isinstance(work, Memory):
        return await watch_memory(server, work, setup.card.mebibytes)
    [warm_up] = await complete(server, server.request(*WARM_UP))
    warm_up.events()
    if isinstance(work, HttpStream):
        return await time_stream(server, work, setup.repeats)
    if isinstance(work, HttpLoad):
        return await time_load(server, work)
    if isinstance(work, HttpGap):
        return await time_gaps(server, work)
    assert isinstance(work, SameBits)
    return await compare_bits(server, work)


def finish(server: Server, measurement: Awaitable[Result]) -> Result:
    try:
        return asyncio.run(asyncio.wait_for(measurement, ROW_SECONDS))
    except TimeoutError:
        return Result.failure(f"no end after {ROW_SECONDS} s")
    except (BenchError, OSError) as error:
        return Result.failure("\n".join([str(error), *server.logged("error: .*")]))


def measure_server(setup: Setup, works: list[Work]) -> Iterator[Result]:
    with Server(setup.nybble, setup.shape, [*setup.flags, "--load-format", "dummy"]) as server:
        for work in works:
            yield finish(server, measure_row(server, work, setup))


async def time_first_token(server: Server, work: Start, began: float) -> Result:
    [stream] = await complete(server, server.request(work.prompt, 1, logprobs=0))
    scored_tokens(stream)
    notes = server.logged(r"(?:loaded|engine ready) in [\d.]+ s|\d+ MiB of the GPU beyond.*")
    for stranded in server.logged(r"\d+(?= MiB of the GPU beyond)"):
        if int(stranded) >= MOST_STRANDED_MEBIBYTES:
            return Result.failure(f"loading took {stranded} MiB of the GPU beyond the weights")
    return Result(stream.token_times()[0] - began, notes)


def measure_start(setup: Setup, works: list[Work]) -> Iterator[Result]:
    [work] = works
    assert isinstance(work, Start)
    with tempfile.TemporaryDirectory(prefix="nybble-", dir=setup.scratch) as folder:
        writing_began = time.perf_counter()
        size = write_checkpoint(setup.shape, Path(folder))
        began = time.perf_counter()
        with Server(setup.nybble, Path(folder), setup.flags) as server:
            result = finish(server, time_first_token(server, work, began))
            result.notes.append(f"{size / 1e9:.1f} GB, written in {began - writing_began:.1f} s")
            yield result
