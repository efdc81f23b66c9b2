"""An elastic job's worker with a table and no framework. A restarted one does as it is told."""

import json
import sys
import time
from pathlib import Path

import numpy as np

import kps
from kps.collectives.objects import survey
from kps.engine.tables import CTable
from kps.tables import agreement
from kps.tables.table import Table

end, steps = Path(sys.argv[1]), json.loads(sys.argv[2])
kps.init()
table = Table(CTable(input_dim=100, width=1, min_count=1, replicas=1, name=b"items"))
for step in steps:
    if step == "read":
        table.read(np.array([1]))
    elif step == "compare":
        agreement.adopt_all([table], survey("tables", [table.identity]), 0, "")
    else:
        table.write(np.array(step), np.ones((len(step), 1)))
print("DONE")
while kps.rank() == 0 and not end.exists():
    time.sleep(0.05)
