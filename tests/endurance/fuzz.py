"""The framer, decoder, parser and whole-request properties with fresh random examples:
python -m tests.endurance.fuzz [EXAMPLES].
"""

import sys

import pytest
from hypothesis import settings

FILES = ["tests/test_framing.py", "tests/test_markup.py", "tests/test_decoding_fuzz.py"]


class Longer:
    @pytest.hookimpl(trylast=True)
    def pytest_configure(self):
        long = settings.get_profile("long")
        examples = int(sys.argv[1]) if sys.argv[1:] else long.max_examples
        settings.register_profile("fuzz", long, max_examples=examples, derandomize=False)
        settings.load_profile("fuzz")


if __name__ == "__main__":
    options = ["-q", "-m", "hypothesis", "--timeout=0"]
    sys.exit(pytest.main([*options, *FILES], [Longer()]))
