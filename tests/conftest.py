import gc
import os
import signal
import tempfile
from importlib.metadata import version

import pytest

# A suite that is started in the background inherits an ignored SIGINT, and some tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The commands must not fill the cache of whoever runs the tests.
os.environ["BAYES_PIPS_CACHE"] = ""

# Tracing makes millions of objects, and by default the collector goes over all of them again and again.
gc.set_threshold(50_000, 20, 100)

# Compilation is most of the suite's time, so the workers and the notebooks' kernels share what each has compiled.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _CACHE = tempfile.TemporaryDirectory()
    os.environ.update(JAX_COMPILATION_CACHE_DIR=_CACHE.name, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0.1")
    # Noting pytest's deep stack on every traced operation is slow, and so are BLAS threads on cores that are full.
    os.environ.update(JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0", OPENBLAS_NUM_THREADS="1")
    # This release can still use XLA's older code generator, which compiles a third quicker. The workers fill the
    # cores, so splitting one compilation over them only adds work.
    if version("jaxlib").startswith("0.10."):
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ.setdefault("XLA_FLAGS", flags)

# These files run their compiled code for long, or test the last digits that users get.
_OPTIMISED = ("real_size", "regret", "simulate", "live", "batches", "examples")
# Of the others, these take longest. They go next, so that no core idles at the end.
_SLOWEST = (
    "reproduction",
    "sweep",
    "priors",
    "priors_dimension",
    "structured",
    "error_probability",
    "discounted",
    "sparse",
    "stored",
    "identify",
)


def _name(path):
    return path.stem.removeprefix("test_")


@pytest.fixture(autouse=True, scope="module")
def _optimised_only_where_it_pays(request):
    """Most tests spend far longer compiling than running, and XLA compiles a third quicker if it does not optimise."""
    import jax

    quick = _name(request.path) not in _OPTIMISED
    # The processes that a test starts do likewise.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(int(quick))
    if quick != jax.config.values["jax_disable_most_optimizations"]:
        jax.config.update("jax_disable_most_optimizations", quick)
        # The two kinds of code differ in their last digits, so they must not mix.
        jax.clear_caches()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: (_name(item.path) not in _OPTIMISED, _name(item.path) not in _SLOWEST))
