"""Long fault runs: `python -m tests.endurance.NAME`. The suite runs a short version of each."""
