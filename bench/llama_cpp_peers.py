"""Times a piece of work on llama.cpp or ik_llama.cpp, by their own benchmark programs."""

import shutil
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from common import BenchError, run_for_json, run_for_text

GPU_FLAGS = "-ngl 999 --flash-attn 1 --batch-size 2048 --ubatch-size 2048"
CPU_FLAGS = "-ngl 0 --flash-attn 0,1"
# Of the table that llama-batched-bench prints.
PREFILL_COLUMN, DECODE_COLUMN = 6, 8

Rates = dict[str, float]  # in tok/s, by the name of the table's row


@dataclass(frozen=True)
class Work:
    """Streams read their prompts and then decode. One of the two is timed, or both."""

    prompt: int
    decode_tokens: int = 0
    streams: int = 1
    times_prefill: bool = False

    def rates(self, prefill: float, decode: float) -> Rates:
        """Names the figures that are wanted, and leaves out the other."""
        rates = {}
        if self.times_prefill:
            rates[f"Prefill of {self.prompt}"] = prefill
        if self.decode_tokens:
            streams = f", {self.streams} streams" if self.streams > 1 else ""
            rates[f"Decode after {self.prompt}{streams}"] = decode
        return rates


@dataclass(frozen=True)
class Peer:
    program: str  # llama-bench
    model: Path
    on_gpu: bool
    threads: int
    repeats: int

    @cached_property
    def is_ik(self) -> bool:
        if self.on_gpu:
            return False
        command = [self.program, "--help"]
        usage = subprocess.run(command, capture_output=True, text=True, check=False)
        return "--run-time-repack" in usage.stdout

    @property
    def name(self) -> str:
        return "ik_llama.cpp" if self.is_ik else "llama.cpp"

    def time(self, work: Work) -> Rates:
        """Each figure is the best of the peer's settings."""
        if work.streams > 1 or (work.times_prefill and work.decode_tokens):
            return self._time_batch(work)
        rate = max(self._time_ik(work) if self.is_ik else self._time_plain(work))
        return work.rates(prefill=rate, decode=rate)

    def _time_plain(self, work: Work) -> list[float]:
        flags = f"--threads {self.threads} {GPU_FLAGS if self.on_gpu else CPU_FLAGS}"
        flags += f" --repetitions {self.repeats} --output json"
        if work.times_prefill:
            flags += f" --n-prompt {work.prompt} --n-gen 0"
        else:
            flags += f" --n-prompt 0 --n-gen {work.decode_tokens} --n-depth {work.prompt}"
        results = run_for_json(self.program, "--model", self.model, *flags.split())
        if self.on_gpu and not all(result["gpu_info"] for result in results):
            raise BenchError(f"{self.program} found no GPU: build it with -DGGML_CUDA=ON")
        return [float(result["avg_ts"]) for result in results]

    def _time_ik(self, work: Work) -> list[float]:
        flags = f"--threads {self.threads} -ngl 0 --repetitions {self.repeats}"
        flags += " --output json --n-gen 0"
        if work.times_prefill:
            flags += f" --n-prompt {work.prompt}"
        else:
            flags += f" --n-prompt 0 -gp {work.prompt},{work.decode_tokens}"
        command = [self.program, "--model", self.model, *flags.split()]
        return [float(run_for_json(*command, "-rtr", repack)[0]["avg_ts"]) for repack in (0, 1)]

    def _time_batch(self, work: Work) -> Rates:
        """By the llama-batched-bench beside llama-bench, which times both parts in one run."""
        program = Path(shutil.which(self.program) or self.program).absolute()
        program = program.with_name("llama-batched-bench")
        flags = f"--threads {self.threads} -ngl {999 if self.on_gpu else 0}"
        flags += f" -npp {work.prompt} -ntg {work.decode_tokens} -npl {work.streams}"
        flags += f" -c {work.streams * (work.prompt + work.decode_tokens)}"
        results = []
        for setting in ["", "-rtr"] if self.is_ik else ["-fa on", "-fa off"]:
            command = [program, "--model", self.model, *flags.split(), *setting.split()]
            # ik_llama.cpp leaves a log in the folder where it runs.
            lines = run_for_text(*command, with_errors=True, folder=self.model.parent).splitlines()
            rows = [line.split("|") for line in lines if line.startswith("|")]
            if len(rows) < 3:
                raise BenchError(f"{program} printed no result")
            results.append(rows[-1])
        return work.rates(
            prefill=max(float(row[PREFILL_COLUMN]) for row in results),
            decode=max(float(row[DECODE_COLUMN]) for row in results),
        )
