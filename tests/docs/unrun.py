"""The blocks that no test runs, each by its page and some of its words, with why.

test_commands.py still parses their commands.
"""

_DIAGRAM = "a diagram"
_VLLM = "needs vLLM; tests/vllm runs these commands on smaller models"
_SELF = "runs these very tests, or the demo, which tests/integration/test_demo.py runs"

UNRUN = {
    ("README.md", "make demo"): _SELF,
    ("docs/architecture.md", "kubectl apply ─"): _DIAGRAM,
    ("docs/architecture.md", "Starting ──"): _DIAGRAM,
    ("docs/benchmarks.md", "make bench-vllm"): "needs a GPU",
    ("docs/concepts.md", "operator ──"): _DIAGRAM,
    ("docs/contributing.md", "make quick"): _SELF,
    ("docs/contributing.md", "make pack-vllm"): "needs the CUDA toolkit, and a GPU machine",
    ("docs/contributing.md", "make bench-sglang"): "needs a GPU machine",
    ("docs/engines.md", "--engine sglang"): "needs SGLang; tests/sglang runs these on smaller models",
    ("docs/operating.md", "certificate.sh"): "tests/e2e/test_release.py runs the script; kubectl is dry-run",
    ("docs/quick-start.md", "make image"): "the image needs Docker and a registry; helm is dry-run",
    ("docs/quick-start.md", "--engine vllm"): _VLLM,
    ("docs/quick-start.md", "weightcache launch"): _VLLM,
    ("docs/security.md", "--allow-uid"): "needs another user; tests/integration/test_access.py has one",
}
