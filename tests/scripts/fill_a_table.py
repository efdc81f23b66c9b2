import numpy as np

import kps

kps.init()
table = kps.layers.ShardedEmbedding(2**31, 256, name="items")
for keys in np.split(np.arange(2_000_000), 200):
    table.write_rows(keys, np.ones((len(keys), 256), "float32"))
