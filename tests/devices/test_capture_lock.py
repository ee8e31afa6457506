import threading
import time
from concurrent.futures import ThreadPoolExecutor

from fastvar.devices.capture_lock import pause_loaders, use_gpu


def test_pause_loaders_excludes_every_other_holder():
    holders, observed = set(), []

    def run_loader():
        for _ in range(50):
            with use_gpu(), use_gpu():
                holders.add(threading.get_ident())
                time.sleep(1e-4)
                holders.remove(threading.get_ident())

    def run_capture():
        for _ in range(20):
            with pause_loaders(), use_gpu():
                holders.add(threading.get_ident())
                time.sleep(1e-4)
                observed.append(len(holders))
                holders.remove(threading.get_ident())

    with ThreadPoolExecutor(5) as pool:
        for future in [pool.submit(work) for work in [run_loader] * 3 + [run_capture] * 2]:
            future.result(timeout=60)
    assert observed == [1] * 40


def test_use_gpu_admits_several_threads():
    barrier = threading.Barrier(2, timeout=60)

    def wait_inside(_):
        with use_gpu():
            return barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(wait_inside, range(2))) == [0, 1]
