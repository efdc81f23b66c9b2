import random

import kps

kps.distribute()
assert len(set(kps.allgather_object(random.random()))) == 1
parts = kps.allgather_object(bytes([kps.rank()]) * 300_000)
assert [part[-1] for part in parts] == list(range(kps.size()))
print(f"RANK {kps.rank()}/{kps.size()} LOCAL {kps.local_rank()}/{kps.local_size()}\n", end="")
