"""The parts of the check, in the order in which they start."""

from dataclasses import dataclass, field

from benchmarks.gpu_check.device import Device

GIB = 2**30
ONE_GPU = "gpu and not two_gpus"


@dataclass(frozen=True)
class Part:
    name: str
    arguments: list[str]  # Python's
    limit: float = 210  # seconds
    gpu_bytes: int = 0  # the most that it takes; parts run together while they fit
    reserve: float = 0  # seconds that earlier parts must leave for it; such a part has the machine to itself
    gpus: int = 1
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def is_tests(self) -> bool:
        return self.arguments[:2] == ["-m", "pytest"]


def pytest_arguments(*arguments: str) -> list[str]:
    plugins = ["-p", "timeout", "-p", "xdist", "-p", "no:cacheprovider", "-p", "benchmarks.gpu_check.plugin"]
    warnings = ["-o", "filterwarnings=default"]  # the host's libraries and driver may warn of anything
    return ["-m", "pytest", *plugins, *warnings, "-v", "--tb=short", "--durations=5", *arguments]


def make_parts(device: Device, cores: int) -> list[Part]:
    rehearsal = device.name == "cpu"

    def tests(*paths: str, marks: str = ONE_GPU) -> list[str]:
        return pytest_arguments("-m", marks, *paths)

    def gpu_file(name: str, marks: str = ONE_GPU) -> list[str]:
        return tests(f"tests/gpu/test_{name}_on_gpus.py", marks=marks)

    attention = "tests/workers/model/backends/test_triton_attention.py"
    placement = "tests/gpu/test_placement_on_gpus.py"
    compilers = min(6, cores // 3)  # nearly all of the attention tests' time is Triton compiling
    masks = "tests/workers/model/sampling/test_grammar.py::test_a_mask_changes_only_what_it_forbids"
    shape = "qwen3-tiny" if rehearsal else "8b" if device.free_bytes > 28 * GIB else "qwen3-1.7b"
    layer = ["--shape", *(("256", "256") if rehearsal else ("4096", "4096"))]
    return [
        Part(
            "attention",
            tests(attention, f"--numprocesses={compilers}", "--dist=loadgroup"),
            gpu_bytes=21 * GIB,
            environment={"TRITON_INTERPRET": "1"} if rehearsal else {},
        ),
        Part("placement", tests(placement), gpu_bytes=5 * GIB),
        Part("graphs", gpu_file("speed"), gpu_bytes=6 * GIB),
        Part("failover", gpu_file("failover"), gpu_bytes=10 * GIB),
        Part("clients", gpu_file("clients"), gpu_bytes=14 * GIB),
        Part("bfloat16", gpu_file("bfloat16"), gpu_bytes=14 * GIB),
        Part("experts", gpu_file("experts"), gpu_bytes=15 * GIB),
        Part("formats", gpu_file("formats"), gpu_bytes=3 * GIB),
        Part("lora", gpu_file("lora"), gpu_bytes=10 * GIB),
        Part("long-prompt", gpu_file("long_prompt"), gpu_bytes=14 * GIB),
        Part("kv-cache", gpu_file("kv_cache"), gpu_bytes=2 * GIB),
        Part("draft", gpu_file("draft"), gpu_bytes=8 * GIB),
        Part("together", gpu_file("combinations"), gpu_bytes=4 * GIB),
        Part("out-of-memory", gpu_file("out_of_memory"), gpu_bytes=14 * GIB),
        Part("encoder", gpu_file("encoder"), gpu_bytes=4 * GIB),
        Part("masks", tests(masks, marks="not gpu" if rehearsal else "gpu"), gpu_bytes=GIB),
        Part("two-gpus", tests(placement, *[attention] * (not rehearsal), marks="two_gpus"), gpu_bytes=2 * GIB, gpus=2),
        Part("tensor-split", gpu_file("split", marks="two_gpus"), gpu_bytes=6 * GIB, gpus=2),
        Part("together-2gpu", gpu_file("combinations", marks="two_gpus"), gpu_bytes=2 * GIB, gpus=2),
        Part("usage", gpu_file("usage"), limit=45, reserve=20),  # it watches the whole card's memory
        Part("products", ["-m", "benchmarks.products", f"--device={device.name}", *layer], limit=60, reserve=40),
        Part("benchmark", ["-m", "benchmarks.gpu", f"--device={device.name}", f"--shape={shape}"], 300, reserve=170),
    ]
