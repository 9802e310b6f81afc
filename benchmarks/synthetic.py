"""Time the synthetic data generator, in separate processes to isolate peak memory.

python benchmarks/synthetic.py [--tables 2000000] [--delivery 200000] [--threads 2]
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from chariot.study.loading import load_study
from chariot.synthetic.delivery import write_delivery
from chariot.synthetic.tables import simulate_tables, write_tables


def simulate_in_memory(settings, _directory, _threads):
    """Simulate cohort tables without writing them; the signature matches that of `write_tables`."""
    simulate_tables(settings)


def benchmark_generator(write, patient_count, threads):
    """Time the data generator `write`, and return a line with wall time, CPU time and peak memory.

    It is first called for 100 people, as a warm-up.
    """
    with tempfile.TemporaryDirectory() as directory:
        write(load_study({"synthetic": {"people": 100}}).synthetic, f"{directory}/warm", threads)
        settings = load_study({"synthetic": {"people": patient_count}}).synthetic
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        write(settings, f"{directory}/timed", threads)
        wall_seconds = time.perf_counter() - wall_start
        cpu_seconds = time.process_time() - cpu_start
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # from kilobytes
    return (
        f"{write.__name__}, {patient_count:,} people: {wall_seconds:.2f} s, "
        f"{cpu_seconds:.2f} s of CPU, {peak_gb:.2f} GB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"--tables": 2_000_000, "--delivery": 200_000, "--threads": 2}.items():
        parser.add_argument(option, type=int, default=default)
    options = parser.parse_args()
    cases = {
        simulate_in_memory: 10_000,
        write_tables: options.tables,
        write_delivery: options.delivery,
    }
    for write, people in cases.items():
        with ProcessPoolExecutor(1) as process:
            print(
                process.submit(benchmark_generator, write, people, options.threads).result(),
                flush=True,
            )
