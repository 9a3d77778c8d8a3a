import os
import tempfile

from hypothesis import HealthCheck, Phase, settings

# Set before tvmconv is imported, and inherited by the tests' child processes.
CACHE_DIRECTORY = tempfile.TemporaryDirectory(prefix="tvmconv-tests-")
os.environ["TVMCONV_CACHE_DIR"] = CACHE_DIRECTORY.name
os.environ["TVMCONV_TUNING_LOG"] = "none"

# An example usually costs a compile, which makes shrinking too slow.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_unconfigure():
    CACHE_DIRECTORY.cleanup()
