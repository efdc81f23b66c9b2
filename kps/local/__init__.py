"""`mode="local"`: each host trains on its own, and the hosts' changes meet now and then.

That is DiLoCo (Douillard et al., 2023), with a part of the model at a time and behind the following
steps (Douillard et al., 2025).
"""
